//! A lake in a folder. object_store's local backend never calls fsync, so this does its own I/O.
//!
//! A file that must appear atomically is first *staged*: written and synced under a temporary name.

use std::fs::{self, File};
use std::io::{self, ErrorKind, IoSlice, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use ndlake_array::{Error, Result, Stamp, fail};

use super::object::{Object, Put, stamp_of_file};
use crate::random::random_bits;

pub(crate) struct Folder {
    pub root: PathBuf,
}

/// Whether the error says that the file system does not implement the call.
fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::InvalidInput)
}

#[cfg(target_os = "linux")]
fn rename_if_absent(from: &Path, to: &Path) -> io::Result<()> {
    let from = std::ffi::CString::new(from.as_os_str().as_encoded_bytes())?;
    let to = std::ffi::CString::new(to.as_os_str().as_encoded_bytes())?;
    let here = libc::AT_FDCWD;
    // SAFETY: both paths end in a zero, and outlive the call.
    let status =
        unsafe { libc::syscall(libc::SYS_renameat2, here, from.as_ptr(), here, to.as_ptr(), libc::RENAME_NOREPLACE) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

#[cfg(not(target_os = "linux"))]
fn rename_if_absent(_: &Path, _: &Path) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

/// Gives a staged file the name `path`, unless that name is taken. Makes a hard link, or renames the file on a file
/// system without hard links, where Linux answers EPERM.
fn publish(staged: &Path, path: &Path) -> io::Result<()> {
    match fs::hard_link(staged, path) {
        Err(error) if is_unsupported(&error) || error.kind() == ErrorKind::PermissionDenied => {
            rename_if_absent(staged, path)
        }
        result => result,
    }
}

/// Makes the entry of `path` in its folder durable.
fn sync_parent(path: &Path) -> io::Result<()> {
    match path.parent() {
        Some(parent) if cfg!(unix) => match File::open(parent)?.sync_all() {
            // Mounts of object stores and shares have no such call, and make an entry durable with its file.
            Err(error) if is_unsupported(&error) => Ok(()),
            result => result,
        },
        _ => Ok(()),
    }
}

/// Creates a folder and its missing parents, durably.
fn create_folders(folder: &Path) -> io::Result<()> {
    match (fs::create_dir(folder), folder.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound && !parent.exists() => {
            create_folders(parent)?;
            create_folders(folder)
        }
        (Err(error), _) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => sync_parent(folder),
    }
}

/// Creates a file that must not exist yet, and its folder if that is missing.
fn create_file(path: &Path) -> io::Result<File> {
    match (File::create_new(path), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
            create_folders(parent)?;
            File::create_new(path)
        }
        (result, _) => result,
    }
}

fn temporary_name() -> String {
    format!(".{:016x}.tmp", random_bits())
}

/// The stamp of a file, or of the file that a symbolic link leads to.
fn stamp_of_entry(entry: &fs::DirEntry) -> io::Result<Stamp> {
    let own = entry.metadata()?;
    // A symbolic link that leads nowhere is listed, and fails when it is read.
    let metadata = if own.is_symlink() { fs::metadata(entry.path()).unwrap_or(own) } else { own };
    stamp_of_file(&metadata)
}

impl Folder {
    pub fn new(root: &Path) -> Result<Self> {
        Ok(Folder { root: std::path::absolute(root).map_err(|error| Error::io(root, &error))? })
    }

    fn locate(&self, path: &str) -> PathBuf {
        if path.is_empty() { self.root.clone() } else { self.root.join(path) }
    }

    /// Whether a file exists. It is an error if the disk cannot tell.
    pub fn exists(&self, path: &str) -> Result<bool> {
        self.locate(path).try_exists().map_err(|error| Error::io(self.locate(path), &error))
    }

    pub fn stamp(&self, path: &str) -> Result<Stamp> {
        let path = self.locate(path);
        path.metadata().and_then(|metadata| stamp_of_file(&metadata)).map_err(|error| Error::io(&path, &error))
    }

    pub fn read(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        tracing::debug!(range = range.as_ref().map(tracing::field::debug), "read {path:?}");
        let path = self.locate(path);
        let failed = |error| Error::io(&path, &error);
        let Some(range) = range else { return fs::read(&path).map(Bytes::from).map_err(failed) };
        let mut file = File::open(&path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        let len = range.end - range.start;
        if range.end > size {
            fail!(
                Damaged,
                "{} is truncated: it has {size} bytes, and should have at least {}",
                path.display(),
                range.end
            );
        }

        // `read_to_end` fills spare capacity, which spares zeroing the buffer first.
        let mut bytes = Vec::with_capacity(len as usize);
        file.seek(SeekFrom::Start(range.start)).map_err(failed)?;
        file.take(len).read_to_end(&mut bytes).map_err(failed)?;
        if bytes.len() as u64 != len {
            return Err(failed(ErrorKind::UnexpectedEof.into()));
        }
        Ok(bytes.into())
    }

    /// The files in and below `folder` whose paths sort after `after`. Symbolic links to folders are not followed, so
    /// vacuum never leaves the lake.
    pub fn list(&self, folder: &str, after: &str) -> Result<Vec<Object>> {
        tracing::debug!("list {folder:?}");
        let mut objects = Vec::new();
        let mut folders = vec![folder.to_owned()];
        while let Some(folder) = folders.pop() {
            let failed = |error| Error::io(self.locate(&folder), &error);
            let entries = match fs::read_dir(self.locate(&folder)) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                entries => entries.map_err(failed)?,
            };
            for entry in entries {
                let entry = entry.map_err(failed)?;
                let name = entry.file_name().to_string_lossy().into_owned();
                let path = if folder.is_empty() { name } else { format!("{folder}/{name}") };
                let add_entry = || {
                    if entry.file_type()?.is_dir() {
                        folders.push(path);
                    } else if path.as_str() > after {
                        objects.push(Object { path, stamp: stamp_of_entry(&entry)? });
                    }
                    io::Result::Ok(())
                };
                // A file may be deleted while its folder is listed.
                match add_entry() {
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::io(entry.path(), &error)),
                    _ => {}
                }
            }
        }
        Ok(objects)
    }

    /// The name of something in the folder that a lake would not have put there.
    pub fn foreign_entry(&self) -> Option<String> {
        let mut names =
            fs::read_dir(&self.root).ok()?.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
        names.find(|name| {
            !["kind=", "_delta_log", "_ndlake", ".", "lost+found"].iter().any(|prefix| name.starts_with(prefix))
        })
    }

    /// Refuses a file system that cannot create a file atomically and only if it is absent, as a commit needs. The test
    /// runs in the nearest folder that exists.
    pub fn check_commits(&self) -> Result<()> {
        let Some(folder) = self.root.ancestors().find(|folder| folder.is_dir()) else { return Ok(()) };
        let staged = folder.join(temporary_name());
        let path = folder.join(temporary_name());
        // Any other failure is for the write itself to report.
        let cannot_commit =
            File::create_new(&staged).is_ok() && publish(&staged, &path).is_err_and(|error| is_unsupported(&error));
        let _ = fs::remove_file(staged);
        let _ = fs::remove_file(path);
        if cannot_commit {
            fail!(
                Unsupported,
                "the file system at {} has neither hard links nor a rename that refuses to replace, so concurrent commits could overwrite each other; ndlake will only read from it. Write to the URL of the storage behind it",
                self.root.display()
            );
        }
        Ok(())
    }

    /// Writes a file durably. `Create` and `Hint` stage it first: `Create` then fails if the path is taken, and `Hint`
    /// replaces the file there. `Fresh` writes in place, since nobody else knows the name yet.
    pub fn put(&self, path: &str, bytes: &[u8], mode: Put) -> Result<()> {
        tracing::debug!(bytes = bytes.len(), "write {path:?}");
        let path = self.locate(path);
        let staged = if mode == Put::Fresh { path.clone() } else { path.with_file_name(temporary_name()) };
        // If this fails, nothing is cleaned up: a file that was there before is not ours.
        let mut file = create_file(&staged).map_err(|error| Error::io(&path, &error))?;
        let result = file.write_all(bytes).and_then(|()| file.sync_data()).and_then(|()| match mode {
            Put::Create => publish(&staged, &path),
            Put::Hint => fs::rename(&staged, &path),
            Put::Fresh => Ok(()),
        });
        if mode == Put::Create || result.is_err() {
            // A leftover is harmless, and vacuum removes it.
            let _ = fs::remove_file(&staged);
        }
        result.map_err(|error| Error::io(&path, &error))?;

        match sync_parent(&path) {
            // Readers see the file already, but a crash could still lose it.
            Err(error) if mode == Put::Create => Err(Error::OutcomeUnknown(Error::io(&path, &error).to_string())),
            result => result.map_err(|error| Error::io(&path, &error)),
        }
    }

    pub fn upload(&self, path: &str) -> Result<FolderUpload> {
        tracing::debug!("write {path:?}");
        let path = self.locate(path);
        Ok(FolderUpload { file: create_file(&path).map_err(|error| Error::io(&path, &error))?, path })
    }

    pub fn delete(&self, path: &str) -> Result<()> {
        tracing::debug!("delete {path:?}");
        match fs::remove_file(self.locate(path)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::io(self.locate(path), &error)),
            _ => Ok(()),
        }
    }
}

/// A large file that is written front to back.
pub(crate) struct FolderUpload {
    file: File,
    path: PathBuf,
}

impl FolderUpload {
    pub fn write(&mut self, pieces: &[Bytes]) -> Result<()> {
        let mut slices: Vec<IoSlice<'_>> =
            pieces.iter().filter(|piece| !piece.is_empty()).map(|piece| IoSlice::new(piece)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            match self.file.write_vectored(rest) {
                Ok(0) => return Err(Error::io(&self.path, &ErrorKind::WriteZero.into())),
                Ok(len) => IoSlice::advance_slices(&mut rest, len),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::io(&self.path, &error)),
            }
        }
        // Lets the disk work while the next rows are encoded. Only `finish` makes them durable.
        #[cfg(target_os = "linux")]
        // SAFETY: the call takes an open descriptor and no pointer.
        unsafe {
            libc::sync_file_range(std::os::fd::AsRawFd::as_raw_fd(&self.file), 0, 0, libc::SYNC_FILE_RANGE_WRITE)
        };
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.file.sync_data().and_then(|()| sync_parent(&self.path)).map_err(|error| Error::io(&self.path, &error))
    }
}
