//! The native methods of the Java class `ndlake.spark.Native`, which documents them. They only convert arguments, and
//! call [`ndlake_engines::connector`].

#![warn(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod call;
mod cluster;
mod handles;

use jni::EnvUnowned;
use jni::objects::{JByteArray, JClass, JLongArray, JObject, JString};
use jni::sys::{jint, jlong};
use ndlake_engines::connector::{self, Reader, Spool, Storer};

use crate::call::{ByteArrays, arrays_of, called, vectors_of};
use crate::cluster::JavaCluster;
use crate::handles::Task;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_ask<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    request: JString<'a>,
) -> JString<'a> {
    called(&mut env, |env| {
        let answer = connector::ask(&request.try_to_string(env)?)?;
        Ok(JString::from_str(env, answer)?)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_planRead<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    request: JString<'a>,
) -> ByteArrays<'a> {
    called(&mut env, |env| {
        let plan = connector::plan_read(&request.try_to_string(env)?)?;
        arrays_of(env, &plan)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_startRead<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    pin: JString<'a>,
    plan: JByteArray<'a>,
    part: JByteArray<'a>,
) -> jlong {
    called(&mut env, |env| {
        let reader =
            Reader::start(&pin.try_to_string(env)?, &env.convert_byte_array(plan)?, env.convert_byte_array(part)?)?;
        Ok(handles::add(Task::Read(reader)))
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_startJob<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    write: JString<'a>,
    job: JByteArray<'a>,
    input: JByteArray<'a>,
) -> jlong {
    called(&mut env, |env| {
        let items = connector::run_job(
            &write.try_to_string(env)?,
            &env.convert_byte_array(job)?,
            &env.convert_byte_array(input)?,
        )?;
        Ok(handles::add(Task::Job(items)))
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_startSpool<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    write: JString<'a>,
) -> jlong {
    called(&mut env, |env| Ok(handles::add(Task::Spool(Box::new(Spool::new(&write.try_to_string(env)?)?.into())))))
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_startStore<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    write: JString<'a>,
    writing: JByteArray<'a>,
) -> jlong {
    called(&mut env, |env| {
        let storer = Storer::new(&write.try_to_string(env)?, &env.convert_byte_array(writing)?)?;
        Ok(handles::add(Task::Store(Box::new(storer.into()))))
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_next<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    task: jlong,
    spare: JByteArray<'a>,
) -> JByteArray<'a> {
    called(&mut env, |env| {
        let Some(pieces) = handles::get(task)?.next()? else { return Ok(JByteArray::default()) };
        let len = pieces.iter().map(|piece| piece.len()).sum();
        let array = if !spare.is_null() && spare.len(env)? >= len { spare } else { JByteArray::new(env, len)? };
        let mut start = 0;
        for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
            array.set_region(env, start, bytemuck::cast_slice(piece))?;
            start += piece.len() as jint;
        }
        Ok(array)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_counts<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    task: jlong,
) -> JLongArray<'a> {
    called(&mut env, |env| {
        let counts = handles::get(task)?.counts();
        let numbers =
            [counts.chunks_read, counts.chunks_from_statistics, counts.bytes_fetched].map(|count| count as jlong);
        let array = JLongArray::new(env, numbers.len())?;
        array.set_region(env, 0, &numbers)?;
        Ok(array)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_push<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    task: jlong,
    bytes: JByteArray<'a>,
) {
    called(&mut env, |env| Ok(handles::get(task)?.push(env.convert_byte_array(bytes)?)?))
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_finish<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    task: jlong,
) -> JByteArray<'a> {
    called(&mut env, |env| Ok(env.byte_array_from_slice(&handles::get(task)?.finish()?)?))
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_close<'a>(mut env: EnvUnowned<'a>, _: JClass<'a>, task: jlong) {
    called(&mut env, |_| {
        handles::remove(task);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_openTasks<'a>(_: EnvUnowned<'a>, _: JClass<'a>) -> jint {
    handles::count() as jint
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_commit<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    write: JString<'a>,
    messages: ByteArrays<'a>,
    cluster: JObject<'a>,
    slots: jint,
) {
    called(&mut env, |env| {
        let write = write.try_to_string(env)?;
        let messages = vectors_of(env, &messages)?;
        Ok(connector::commit(&write, &messages, &JavaCluster::new(env, &cluster, slots as u64))?)
    })
}

#[unsafe(no_mangle)]
extern "system" fn Java_ndlake_spark_Native_discard<'a>(
    mut env: EnvUnowned<'a>,
    _: JClass<'a>,
    write: JString<'a>,
    messages: ByteArrays<'a>,
) {
    called(&mut env, |env| Ok(connector::discard(&write.try_to_string(env)?, &vectors_of(env, &messages)?)?))
}
