//! `rdma-sys` 0.3.0 asks for bindgen 0.59, which panics with libclang 16 and later. The workspace
//! patches that dependency to this crate, which is a current bindgen under the old version number.

pub use current::*;
