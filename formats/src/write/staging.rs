//! Output that appears whole or not at all.

use std::path::{Path, PathBuf};

use ndlake_core::{Error, Result, fail};

/// A temporary place beside an output. Dropping it discards what was written there.
#[derive(Debug)]
pub struct Staging {
    folder: tempfile::TempDir,
    staged: PathBuf,
    target: PathBuf,
}

impl Staging {
    /// Prepares to write the file or folder `target`. Of folders it replaces only a Zarr store.
    pub fn new(target: &Path) -> Result<Self> {
        let Some(target) = &target.to_str().map_or(Ok(Some(target.to_owned())), ndlake_core::local_path)? else {
            fail!(Invalid, "{target:?}: output goes to a local path")
        };
        if target.is_dir()
            && !(target.join("zarr.json").exists()
                && target.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zarr")))
        {
            fail!(Invalid, "{target:?} is a folder that exists; remove it, or choose another name");
        }
        let parent = target.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let folder = tempfile::Builder::new()
            .prefix(".ndlake-")
            .tempdir_in(parent)
            .map_err(|error| Error::io(parent, &error.kind().into()))?;
        Ok(Staging { staged: folder.path().join("new"), folder, target: target.to_owned() })
    }

    /// Where to create the file or folder.
    pub fn path(&self) -> &Path {
        &self.staged
    }

    /// Moves it into place.
    pub fn publish(self) -> Result<()> {
        let old = self.target.is_dir().then(|| self.folder.path().join("old"));
        old.iter()
            .try_for_each(|old| std::fs::rename(&self.target, old))
            .map_err(|error| Error::io(&self.target, &error))?;
        std::fs::rename(&self.staged, &self.target).map_err(|error| {
            let restored = old.map_or(Ok(()), |old| std::fs::rename(old, &self.target));
            Error::io(&self.target, &restored.err().unwrap_or(error))
        })
    }

    pub(super) fn free_bytes(&self) -> u64 {
        fs4::available_space(self.folder.path()).unwrap_or(u64::MAX)
    }
}
