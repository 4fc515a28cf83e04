//! The stored part of a payload.

use std::sync::Arc;

/// The leading bytes of a payload, whose rest is zeroes. Copying only them keeps line rate cheap.
#[derive(Clone, Debug, Default)]
pub(super) struct Head {
    /// Zeroes where the payload has ended.
    pub(super) lead: [u8; Head::LEAD],
    more: Option<Arc<Vec<u8>>>,
}

impl Head {
    /// The headers of PGM data, which is all that most packets hold.
    pub(super) const LEAD: usize = 24;

    pub(super) fn new(lead: [u8; Head::LEAD], more: Vec<u8>) -> Head {
        Head { lead, more: (!more.is_empty()).then(|| Arc::new(more)) }
    }

    /// What follows the lead.
    pub(super) fn more(&self) -> &[u8] {
        self.more.as_ref().map_or(&[], |more| more)
    }

    /// The whole of a payload of `length`.
    pub(super) fn payload(&self, length: u16) -> Vec<u8> {
        let mut payload = [&self.lead, self.more()].concat();
        payload.resize(length.into(), 0);
        payload
    }

    /// Whether it stands for the same payload as these parts.
    pub(super) fn is(&self, lead: &[u8; Head::LEAD], more: &[u8]) -> bool {
        let own = self.more();
        self.lead == *lead && (own.is_empty() && more.is_empty() || same_but_for_zeroes(own, more))
    }
}

impl From<&[u8]> for Head {
    fn from(bytes: &[u8]) -> Head {
        let (first, more) = bytes.split_at(bytes.len().min(Head::LEAD));
        let mut lead = [0; Head::LEAD];
        lead[..first.len()].copy_from_slice(first);
        Head::new(lead, more.to_vec())
    }
}

fn same_but_for_zeroes(a: &[u8], b: &[u8]) -> bool {
    let common = a.len().min(b.len());
    a[..common] == b[..common] && a[common..].iter().chain(&b[common..]).all(|&byte| byte == 0)
}
