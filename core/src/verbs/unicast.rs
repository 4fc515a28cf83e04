//! UD unicast, which carries PGM's NAKs.

/// The caller's small number for a remote queue. It names a lookup, and what that found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId(pub u16);

/// The receives that a unicast queue keeps posted, and the sends that it takes at once.
pub const UNICAST_DEPTH: usize = 256;
