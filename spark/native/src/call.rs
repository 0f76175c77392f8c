//! Calls the library from Java: lets a killed task stop the call, and turns errors and panics into exceptions.

use std::cell::Cell;
use std::time::Instant;

use jni::errors::ThrowRuntimeExAndDefault;
use jni::objects::{JByteArray, JObjectArray};
use jni::strings::JNIString;
use jni::{Env, EnvUnowned, JavaVM, jni_sig, jni_str};
use ndlake_core::{Error, Setting, with_interrupt};
use ndlake_runtime::ahead::catching;
use ndlake_runtime::interrupt::POLL;

/// Java's `byte[][]`.
pub type ByteArrays<'a> = JObjectArray<'a, JByteArray<'a>>;

/// An error of the library or of JNI.
pub struct Failure(pub Error);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure(error)
    }
}

impl From<jni::errors::Error> for Failure {
    fn from(error: jni::errors::Error) -> Self {
        Failure(Error::invalid(error))
    }
}

pub fn arrays_of<'a>(env: &mut Env<'a>, vectors: &[Vec<u8>]) -> Result<ByteArrays<'a>, Failure> {
    let arrays = ByteArrays::new(env, vectors.len(), JByteArray::default())?;
    for (index, vector) in vectors.iter().enumerate() {
        let array = env.byte_array_from_slice(vector)?;
        arrays.set_element(env, index, &array)?;
        env.delete_local_ref(array);
    }
    Ok(arrays)
}

pub fn vectors_of(env: &mut Env<'_>, arrays: &ByteArrays<'_>) -> Result<Vec<Vec<u8>>, Failure> {
    let mut vectors = Vec::new();
    for index in 0..arrays.len(env)? {
        let array = arrays.get_element(env, index)?;
        vectors.push(env.convert_byte_array(&array)?);
        env.delete_local_ref(array);
    }
    Ok(vectors)
}

/// Asks Java whether this thread or its task has been told to stop.
fn must_stop() -> jni::errors::Result<bool> {
    JavaVM::singleton()?.with_local_frame(4, |env| {
        env.call_static_method(jni_str!("ndlake/spark/Native"), jni_str!("mustStop"), jni_sig!("()Z"), &[])?.z()
    })
}

fn message_of(error: &Error) -> String {
    match error.setting() {
        Some(Setting::AllowLinks) => format!("{error} (use the option allowLinks)"),
        _ => error.to_string(),
    }
}

/// Runs the body of a native method. If it fails, a `LakeException` is thrown, unless Java has already thrown its own.
pub fn called<'a, T: Default>(env: &mut EnvUnowned<'a>, body: impl FnOnce(&mut Env<'a>) -> Result<T, Failure>) -> T {
    let last_answer = Cell::new((Instant::now(), false));
    let is_stopped = move || {
        let (time, is_stopped) = last_answer.get();
        if !is_stopped && time.elapsed() >= POLL {
            last_answer.set((Instant::now(), must_stop().unwrap_or(false)));
        }
        last_answer.get().1
    };
    let outcome =
        env.with_env(|env| match catching(|| with_interrupt(is_stopped, || body(env).map_err(|failure| failure.0))) {
            Ok(result) => Ok(result),
            Err(_) if env.exception_check() => Err(jni::errors::Error::JavaException),
            Err(error) => env
                .throw_new(jni_str!("ndlake/spark/LakeException"), JNIString::from(message_of(&error)))
                .map(|()| T::default()),
        });
    outcome.resolve::<ThrowRuntimeExAndDefault>()
}
