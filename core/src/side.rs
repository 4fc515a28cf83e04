//! The two sides of the bridge.

use std::fmt;
use std::ops::{Index, IndexMut};

use crate::wire::LinkLayer;

/// One side of the bridge. A direction is named after the side on which its packets arrive.
///
/// The name is a role. Addressing follows the port's [`LinkLayer`], so
/// either side can be a RoCE port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Side {
    /// The side that is normally InfiniBand.
    #[default]
    Ib,
    /// The side that is normally RoCE.
    Roce,
}

impl Side {
    /// Both sides, InfiniBand first.
    pub const BOTH: [Side; 2] = [Side::Ib, Side::Roce];

    /// The link layer that the side is named after.
    pub const fn usual_link_layer(self) -> LinkLayer {
        match self {
            Side::Ib => LinkLayer::InfiniBand,
            Side::Roce => LinkLayer::Ethernet,
        }
    }

    /// The opposite side.
    #[inline]
    pub const fn other(self) -> Side {
        match self {
            Side::Ib => Side::Roce,
            Side::Roce => Side::Ib,
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Side::Ib => "InfiniBand",
            Side::Roce => "RoCE",
        })
    }
}

/// One value for each [`Side`], InfiniBand first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerSide<T>(pub [T; 2]);

impl<T> PerSide<T> {
    /// Makes each side's value with `make`.
    pub fn from_fn(make: impl FnMut(Side) -> T) -> Self {
        PerSide(Side::BOTH.map(make))
    }

    /// The value of `side`, then that of the other side.
    #[inline]
    pub fn split(&mut self, side: Side) -> (&mut T, &mut T) {
        let [ib, roce] = &mut self.0;
        match side {
            Side::Ib => (ib, roce),
            Side::Roce => (roce, ib),
        }
    }
}

impl<T> Index<Side> for PerSide<T> {
    type Output = T;

    #[inline]
    fn index(&self, side: Side) -> &T {
        &self.0[side as usize]
    }
}

impl<T> IndexMut<Side> for PerSide<T> {
    #[inline]
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self.0[side as usize]
    }
}
