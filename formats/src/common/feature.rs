//! Calling a format that a build may have left out.

/// Gives the `Result` of `call` if the Cargo feature is on, and else an error that names the feature.
macro_rules! with_feature {
    ($feature:literal, $call:expr) => {{
        #[cfg(feature = $feature)]
        let result = $call;
        #[cfg(not(feature = $feature))]
        let result = Err(ndlake_core::Error::Unsupported(format!(
            "this build of ndlake leaves that format out; build it with the Cargo feature {:?}",
            $feature
        )));
        result
    }};
}
pub(crate) use with_feature;
