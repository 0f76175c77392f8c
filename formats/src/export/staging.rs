//! Output that appears whole or not at all. It is written to a temporary folder, and then moved to its *target*. A
//! folder is replaced only if nothing in it would be lost.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use ndlake_core::{Error, Result, fail};

/// A temporary place beside an output. Dropping it discards what was written there.
#[derive(Debug)]
pub struct Staging {
    folder: tempfile::TempDir,
    staged: PathBuf,
    target: PathBuf,
}

/// Whether `path` is a device or a pipe, which is written to and never replaced.
fn is_stream(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

#[cfg(feature = "zarr")]
fn is_zarr_array(folder: &Path) -> bool {
    fs::read(folder.join("zarr.json")).is_ok_and(|document| crate::zarr::read::describes_array(&document))
}

/// A build without Zarr writes no store, so any file of an old one counts as lost.
#[cfg(not(feature = "zarr"))]
fn is_zarr_array(_: &Path) -> bool {
    false
}

/// An array, a group or another file in the Zarr store `old` that has no counterpart in `new`.
fn first_lost(old: &Path, new: &Path) -> io::Result<Option<PathBuf>> {
    if !new.exists() {
        return Ok(Some(old.to_owned()));
    }
    if !old.is_dir() || is_zarr_array(old) {
        return Ok(None);
    }
    for entry in fs::read_dir(old)? {
        let name = entry?.file_name();
        if let Some(lost) = first_lost(&old.join(&name), &new.join(&name))? {
            return Ok(Some(lost));
        }
    }
    Ok(None)
}

impl Staging {
    /// Prepares to write the file or folder `target`, or what it is a symbolic link to.
    /// Of folders it replaces only a Zarr store, and only if the new one has all its arrays.
    pub fn new(target: &Path) -> Result<Self> {
        let Some(mut target) = target.to_str().map_or(Ok(Some(target.to_owned())), ndlake_core::local_path)? else {
            fail!(Invalid, "{target:?}: output goes to a local path")
        };
        let is_zarr_store = |folder: &Path| {
            folder.join("zarr.json").exists()
                && folder.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zarr"))
        };
        if target.is_dir() && !is_zarr_store(&target) {
            fail!(Exists, "{target:?} is a folder that exists; remove it, or choose another name");
        }
        if target.is_symlink() && !is_stream(&target) {
            target = target.canonicalize().map_err(|error| Error::io(&target, &error))?;
        }

        let parent = if is_stream(&target) {
            std::env::temp_dir()
        } else {
            target.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new(".")).to_owned()
        };
        let folder = tempfile::Builder::new()
            .prefix(".ndlake-")
            .tempdir_in(&parent)
            .map_err(|error| Error::io(&parent, &error.kind().into()))?;
        Ok(Staging { staged: folder.path().join("new"), folder, target })
    }

    /// Where to create the file or folder.
    pub fn path(&self) -> &Path {
        &self.staged
    }

    /// Where the output will be once it is published.
    pub fn target(&self) -> &Path {
        &self.target
    }

    /// Moves the output into place, or copies it if the target is a device or a pipe.
    pub fn publish(self) -> Result<()> {
        let failed = |error| Error::io(&self.target, &error);
        if is_stream(&self.target) {
            let mut stream = fs::OpenOptions::new().write(true).open(&self.target).map_err(failed)?;
            let mut file = fs::File::open(&self.staged).map_err(failed)?;
            io::copy(&mut file, &mut stream).map_err(failed)?;
            return Ok(());
        }

        if self.target.is_dir()
            && let Some(lost) = first_lost(&self.target, &self.staged).map_err(failed)?
        {
            fail!(
                Exists,
                "replacing {:?} would delete {lost:?}; remove the store, or choose another name",
                self.target
            );
        }
        if let Ok(old) = self.target.metadata()
            && old.is_dir() == self.staged.is_dir()
        {
            fs::set_permissions(&self.staged, old.permissions()).map_err(failed)?;
        }

        // A rename cannot replace a folder, so the old one is moved aside, and back if the rename fails.
        let old = self.target.is_dir().then(|| self.folder.path().join("old"));
        if let Some(old) = &old {
            fs::rename(&self.target, old).map_err(failed)?;
        }
        fs::rename(&self.staged, &self.target).map_err(|error| {
            let restored = old.map_or(Ok(()), |old| fs::rename(old, &self.target));
            failed(restored.err().unwrap_or(error))
        })
    }

    pub(super) fn free_bytes(&self) -> u64 {
        fs4::available_space(self.folder.path()).unwrap_or(u64::MAX)
    }
}
