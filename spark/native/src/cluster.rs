//! The Java class `Jobs` as the cluster of a write.

use std::cell::RefCell;

use jni::objects::{JByteArray, JObject, JObjectArray};
use jni::{Env, JValue, jni_sig, jni_str};
use ndlake_core::Result;
use ndlake_engines::connector::Cluster;

use crate::call::{Failure, arrays_of, vectors_of};

/// An exception from a job stays pending, and is the one that the native method throws.
pub struct JavaCluster<'a, 'local> {
    env: RefCell<&'a mut Env<'local>>,
    jobs: &'a JObject<'local>,
    slots: u64,
}

impl<'a, 'local> JavaCluster<'a, 'local> {
    pub fn new(env: &'a mut Env<'local>, jobs: &'a JObject<'local>, slots: u64) -> Self {
        JavaCluster { env: RefCell::new(env), jobs, slots }
    }

    fn run(&self, job: &[u8], inputs: &[Vec<u8>], writing: &[u8], partitions: u64) -> Result<Vec<Vec<u8>>, Failure> {
        let env = &mut **self.env.borrow_mut();
        let job = env.byte_array_from_slice(job)?;
        let inputs = arrays_of(env, inputs)?;
        let writing = env.byte_array_from_slice(writing)?;
        let arguments = [(&job).into(), (&inputs).into(), (&writing).into(), JValue::Int(partitions as i32)];
        let results = env.call_method(self.jobs, jni_str!("run"), jni_sig!("([B[[B[BI)[[B"), &arguments)?.l()?;
        let results = env.cast_local::<JObjectArray<JByteArray>>(results)?;
        vectors_of(env, &results)
    }
}

impl Cluster for JavaCluster<'_, '_> {
    fn slots(&self) -> u64 {
        self.slots
    }

    fn map(&self, job: &[u8], inputs: &[Vec<u8>]) -> Result<Vec<Vec<u8>>> {
        self.run(job, inputs, &[], 0).map_err(|failure| failure.0)
    }

    fn shuffle(&self, job: &[u8], inputs: &[Vec<u8>], writing: &[u8], partitions: u64) -> Result<Vec<Vec<u8>>> {
        self.run(job, inputs, writing, partitions).map_err(|failure| failure.0)
    }
}
