//! What the C libraries need around them. Nothing here owns a verbs object.

pub(crate) mod background;
pub(crate) mod extended;
pub(crate) mod layout;
pub(crate) mod os;
