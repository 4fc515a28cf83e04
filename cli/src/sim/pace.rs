//! How much a sender sends, in bits or in packets.

use anyhow::{Context, Result, anyhow};
use ib2roce_backend_sim::{Network, Rate};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pace {
    Wire(Rate),
    Packets(f64),
}

impl Pace {
    pub(super) fn parse(text: &str) -> Result<Pace> {
        let lower = text.to_ascii_lowercase();
        let count =
            if ["0", "off"].contains(&&*lower) { Some("0") } else { lower.strip_suffix("pps") };
        let Some(count) = count else {
            return text
                .parse()
                .map(Pace::Wire)
                .map_err(|error| anyhow!("{error}; or give 5000pps"));
        };
        let scaled = [('k', 1e3), ('m', 1e6)]
            .into_iter()
            .find_map(|(unit, scale)| Some((count.strip_suffix(unit)?, scale)));
        let (digits, scale) = scaled.unwrap_or((count, 1.0));
        let count = digits.parse::<f64>().ok().filter(|count| count.is_finite() && *count >= 0.0);
        let count =
            count.with_context(|| format!("'{text}' is not a rate such as 500pps or 20kpps"))?;
        Ok(Pace::Packets(count * scale))
    }

    /// The wire rate on `network`, for payloads of `size`.
    pub(super) fn on(self, network: &Network, size: u16) -> Rate {
        match self {
            Pace::Wire(rate) => rate,
            Pace::Packets(count) => {
                Rate::new((count * 8.0 * f64::from(network.wire_bytes(size, false))).round() as u64)
            }
        }
    }
}
