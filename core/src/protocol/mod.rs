//! What a payload means.

pub mod pgm;
