//! What all headers share: a fixed number of bytes, with named bit fields.

use super::FrameError;

/// Defines a header as its bytes, so that even reserved bits survive parsing and emitting.
///
/// A field is `getter, setter: type = first bit, bits`, counted from the most significant bit of
/// byte 0. Once the length has been checked, no accessor can fail.
macro_rules! header {
    ($(#[$doc:meta])* $name:ident, $length:literal, $label:literal {
        $($(#[$field_doc:meta])* $get:ident, $with:ident: $type:ty = $first:literal, $bits:literal;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub struct $name(pub(super) [u8; $length]);

        impl $name {
            /// Its length in bytes.
            pub const LEN: usize = $length;

            /// A header of zeroes.
            pub const ZERO: $name = $name([0; $length]);

            /// Takes it off the front of `bytes`.
            pub(super) fn take(bytes: &mut &[u8]) -> Result<$name, super::FrameError> {
                super::header::take(bytes, $label).map($name)
            }

            $(
                $(#[$field_doc])*
                #[inline]
                pub fn $get(&self) -> $type {
                    super::header::get(&self.0, $first, $bits) as $type
                }

                #[doc = concat!("With another [`", stringify!($get), "`](Self::", stringify!($get), "), cut to its width.")]
                #[inline]
                #[must_use]
                pub fn $with(mut self, value: $type) -> $name {
                    super::header::set(&mut self.0, $first, $bits, value.into());
                    self
                }
            )*
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))$(.field(stringify!($get), &self.$get()))*.finish()
            }
        }
    };
}
pub(super) use header;

/// Takes `N` bytes off the front of `bytes`, or says that the frame ends within `what`.
#[inline]
pub(super) fn take<const N: usize>(
    bytes: &mut &[u8],
    what: &'static str,
) -> Result<[u8; N], FrameError> {
    let (head, rest) = bytes.split_first_chunk().ok_or(FrameError::Truncated(what))?;
    *bytes = rest;
    Ok(*head)
}

/// The bytes that a field touches as one number, and how far the field is from its low end.
#[inline]
fn window(bytes: &[u8], first: usize, bits: usize) -> (std::ops::Range<usize>, u128, usize) {
    let range = first / 8..(first + bits).div_ceil(8);
    let value = bytes[range.clone()].iter().fold(0, |value, &byte| value << 8 | u128::from(byte));
    (range.clone(), value, range.end * 8 - first - bits)
}

#[inline]
pub(super) fn get(bytes: &[u8], first: usize, bits: usize) -> u128 {
    let (_, value, shift) = window(bytes, first, bits);
    value >> shift & u128::MAX >> (128 - bits)
}

#[inline]
pub(super) fn set(bytes: &mut [u8], first: usize, bits: usize, field: u128) {
    let (range, value, shift) = window(bytes, first, bits);
    let mask = u128::MAX >> (128 - bits) << shift;
    let value = (value & !mask | field << shift & mask).to_be_bytes();
    bytes[range.clone()].copy_from_slice(&value[16 - range.len()..]);
}
