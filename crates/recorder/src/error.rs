//! Why a file cannot be written or read.

/// Why a recorder's file cannot be written or read. The caller names the file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// A running process writes to it.
    #[error("another instance is recording there")]
    InUse,
    /// It is some other file, which is left alone.
    #[error("it is not a flight recorder's file")]
    Foreign,
    /// Another file has the name under which an earlier run would be kept.
    #[error("{} is in the way of the earlier runs", .0.display())]
    InTheWay(std::path::PathBuf),
    /// A later release wrote it.
    #[error("it has format version {0}, and this release reads up to 2: use a newer ib2roce")]
    Version(u32),
    /// Its header is cut short, or does not match its checksum.
    #[error("its header is damaged")]
    Header,
    /// Another program has cut the file short while it was being written.
    #[error("the file was truncated")]
    Fault,
}
