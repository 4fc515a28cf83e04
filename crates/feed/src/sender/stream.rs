//! One group's sequence numbers, and what its repairs are made from.

use ib2roce_core::pgm::Kind;

use crate::emit::{Channel, Data, Spm};
use crate::payload::Payload;

/// What differs between packets, besides their numbers. A repair is written again from this.
#[derive(Clone, Copy)]
#[repr(C, packed(2))]
pub(super) struct Original {
    pub(super) stamp: u64,
    pub(super) length: u16,
}

pub(super) struct Stream {
    pub(super) channel: Channel,
    /// An SPM has to go before the next data.
    pub(super) owes_spm: bool,
    first: u32,
    sent: u64,
    spms: u32,
    /// A ring, in which the next packet goes to `next`.
    window: Box<[Original]>,
    next: usize,
}

impl Stream {
    pub(super) fn new(channel: Channel, first: u32, window: usize) -> Stream {
        // Not zeros, so that the pages are touched now and not while sending.
        let window = vec![Original { stamp: 1, length: 1 }; window].into();
        Stream { channel, owes_spm: true, first, sent: 0, spms: 0, window, next: 0 }
    }

    /// The sequence number of the next data.
    #[inline]
    fn coming(&self) -> u32 {
        self.first.wrapping_add(self.sent as u32)
    }

    #[inline]
    fn held(&self) -> u32 {
        self.sent.min(self.window.len() as u64) as u32
    }

    /// How many packets ago `sequence` was sent, if it is in the window. The last is 1.
    pub(super) fn age(&self, sequence: u32) -> Option<u32> {
        Some(self.coming().wrapping_sub(sequence)).filter(|age| (1..=self.held()).contains(age))
    }

    #[inline]
    pub(super) fn original(&mut self, bytes: &mut [u8], payload: Payload, length: u16) -> usize {
        self.window[self.next] = Original { stamp: payload.stamp, length };
        self.next = if self.next + 1 == self.window.len() { 0 } else { self.next + 1 };
        self.sent += 1;
        // The C tool starts over at a SYN, and counts nothing until the next SPM.
        self.owes_spm = self.sent == 1;
        self.data(bytes, Kind::Odata, 1, payload, length)
    }

    /// `age` comes from [`age`](Self::age). The stamp of `payload` is replaced.
    pub(super) fn repair(&self, bytes: &mut [u8], age: u32, payload: Payload) -> usize {
        let at = (self.next + self.window.len() - age as usize) % self.window.len();
        let Original { stamp, length } = self.window[at];
        self.data(bytes, Kind::Rdata, age, Payload { stamp, ..payload }, length)
    }

    #[inline]
    fn data(&self, bytes: &mut [u8], kind: Kind, age: u32, payload: Payload, length: u16) -> usize {
        let [sequence, trail] = [age, self.held()].map(|back| self.coming().wrapping_sub(back));
        let syn = u64::from(age) == self.sent;
        self.channel
            .data(bytes, &Data { kind, sequence, trail, syn, payload, length: length.into() })
    }

    pub(super) fn spm(&mut self, bytes: &mut [u8], fin: bool) -> usize {
        self.spms = self.spms.wrapping_add(1);
        self.owes_spm = false;
        // An empty window has its trail one after its lead (RFC 3208, section 3.3).
        let [trail, lead] = [self.held(), 1].map(|back| self.coming().wrapping_sub(back));
        self.channel.spm(bytes, &Spm { sequence: self.spms, trail, lead, fin })
    }
}
