//! Disks and object stores: bytes in, bytes out.

mod azure;
pub(crate) mod backend;
pub(crate) mod credentials_client;
mod early;
mod federation;
mod google;
pub(crate) mod inputs;
pub(crate) mod linked;
mod listings;
pub(crate) mod local;
pub(crate) mod location;
pub(crate) mod object;
mod patience;
mod remote;
mod remote_upload;
mod renewing;
mod s3;
mod settings;
mod supplied;
pub(crate) mod turn;
mod unity;
mod uploads;
