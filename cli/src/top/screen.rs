//! Shares out the screen's rows among the sections, and draws them.

use ratatui::buffer::Buffer;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::Widget;

use super::feeds::{self, Found, Order};
use super::model::Model;
use super::sections::{self, Column, Section, Width};

/// The size of `--once`, less its blank lines.
const PLAIN: Rect = Rect::new(0, 0, 132, 80);

/// More would not fit the last line.
const LONGEST_SEARCH: usize = 64;

/// What the user has chosen.
#[derive(Default)]
pub(super) struct View {
    pub(super) colour: bool,
    pub(super) order: Order,
    /// The groups above the first that is shown, and how many fit.
    pub(super) scroll: usize,
    pub(super) page: usize,
    /// The groups that the search has found.
    pub(super) found: usize,
    pub(super) search: String,
    pub(super) is_typing: bool,
}

impl View {
    /// Returns whether `key` quits.
    pub(super) fn press(&mut self, key: KeyCode) -> bool {
        match key {
            KeyCode::Esc if self.is_typing || !self.search.is_empty() => {
                self.search.clear();
                self.is_typing = false;
            }
            KeyCode::Char(typed) if self.is_typing => {
                self.search.extend((self.search.len() < LONGEST_SEARCH).then_some(typed));
                self.scroll = 0;
            }
            KeyCode::Backspace if self.is_typing => _ = self.search.pop(),
            KeyCode::Enter => self.is_typing = false,
            KeyCode::Char('/') => self.is_typing = true,
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return true,
            _ => self.move_groups(key),
        }
        false
    }

    fn move_groups(&mut self, key: KeyCode) {
        self.scroll = match key {
            KeyCode::Down | KeyCode::Char('j') => self.scroll.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => self.scroll.saturating_sub(1),
            KeyCode::PageDown | KeyCode::Char(' ') => self.scroll.saturating_add(self.page),
            KeyCode::PageUp => self.scroll.saturating_sub(self.page),
            KeyCode::End => usize::MAX,
            KeyCode::Home => 0,
            KeyCode::Char('s') => {
                self.order = self.order.next();
                0
            }
            _ => self.scroll,
        };
    }

    pub(super) fn draw(&mut self, model: &Model, buffer: &mut Buffer) {
        let area = buffer.area;
        let keys = u16::from(area.height >= 12);
        self.body(model, Rect { height: area.height - keys, ..area }, buffer);
        if keys > 0 {
            let all = self.found;
            let last = self.scroll + self.page;
            let place = match all > self.page && self.page > 0 {
                true => format!("  ↑↓ PgUp PgDn  groups {}-{last} of {all}", self.scroll + 1),
                false => String::new(),
            };
            let (search, order) = (sections::escape(&self.search), self.order.name());
            let text = match (self.is_typing, search.is_empty()) {
                (true, _) => format!("search: {search}_  Enter keeps it  Esc clears it"),
                (false, true) => format!("q quit  s sort: {order}  / search{place}"),
                (false, false) => format!("q quit  s sort: {order}  /{search} (Esc clears){place}"),
            };
            put(text.dim().into(), Rect { y: area.bottom() - 1, height: 1, ..area }, buffer);
        }
        if !self.colour {
            buffer.set_style(area, Style::new().fg(Color::Reset));
        }
    }

    fn body(&mut self, model: &Model, area: Rect, buffer: &mut Buffer) {
        let mut lines = area.rows();
        for (line, place) in sections::headline(model).into_iter().zip(&mut lines) {
            put(line, place, buffer);
        }
        let mut lines = lines.collect::<Vec<_>>().into_iter();
        let traffic = sections::traffic(model, area.width);
        let cores = sections::cores(model);
        let drops = sections::drops(model);
        let events = sections::events(model);
        let Found { feeds, mut groups } = Found::new(model, &self.search);
        let feeds = feeds::feeds(feeds, area.width);
        let rows = |section: &Section| section.rows.len().max(1);
        // An older bridge has no feeds.
        let of_feeds = if model.feeds.is_empty() { 0 } else { rows(&feeds) };
        let wanted = [
            of_feeds,
            rows(&traffic),
            rows(&cores),
            rows(&drops),
            groups.len().max(1),
            rows(&events),
        ];
        let (heights, spare) = share(wanted, lines.len());
        self.found = groups.len();
        self.page = heights[4];
        self.scroll = self.scroll.min(self.found.saturating_sub(self.page));
        feeds::sort(&mut groups, self.order);
        let shown = &groups[self.scroll..self.found.min(self.scroll + self.page)];
        let groups = feeds::groups(model, shown, area.width);
        let all =
            [feeds, traffic, cores, drops, groups, events].into_iter().zip(heights).enumerate();
        for (index, (mut section, height)) in all.filter(|(_, (_, height))| *height > 0) {
            if spare {
                lines.next();
            }
            // The latest events are all that anyone expects, but a hidden feed or drop is news.
            if let (0 | 2..=4, hidden @ 1..) = (index, wanted[index].saturating_sub(height)) {
                section.columns[0].heading += &format!(" (+{hidden})");
            }
            table(section, lines.by_ref().take(height + 1), buffer);
        }
    }
}

/// The rows that each section gets of those it wants, besides its heading, and whether there is
/// room for a blank line above each.
fn share(wanted: [usize; 6], lines: usize) -> ([usize; 6], bool) {
    const ROUNDS: [[usize; 6]; 4] =
        [[3, 2, 1, 1, 1, 1], [6, 2, 2, 3, 3, 3], [10, 2, 4, 4, 6, 4], [20, 2, 8, 8, 12, 8]];
    let modest = wanted.iter().zip(ROUNDS[2]).map(|(rows, most)| 2 + most.min(*rows));
    let spare = lines >= modest.sum();
    let mut left = lines - if spare { wanted.len() } else { 0 };
    let mut heights = [0; 6];
    for limits in ROUNDS.into_iter().chain([[usize::MAX; 6]]) {
        for ((height, wanted), limit) in heights.iter_mut().zip(wanted).zip(limits) {
            let heading = usize::from(*height == 0);
            let more = (wanted.min(limit) - *height).min(left.saturating_sub(heading));
            if more > 0 {
                *height += more;
                left -= more + heading;
            }
        }
    }
    (heights, spare)
}

fn table(section: Section, mut lines: impl Iterator<Item = Rect>, buffer: &mut Buffer) {
    let Section { columns, mut rows, empty } = section;
    let Some(top) = lines.next() else { return };
    buffer.set_style(top, Style::new().reversed());
    row(&columns, columns.iter().map(|it| it.heading.as_str().into()).collect(), top, buffer);
    if rows.is_empty() {
        rows.push(vec![empty.dim()]);
    }
    rows.into_iter().zip(lines).for_each(|(cells, line)| row(&columns, cells, line, buffer));
}

fn row(columns: &[Column], cells: Vec<Span<'_>>, line: Rect, buffer: &mut Buffer) {
    let mut x = line.x;
    for (column, cell) in columns.iter().zip(cells) {
        let left = line.right().saturating_sub(x);
        let (text, place) = match column.width {
            Width::Text(width) => (cell.into(), Rect { x, width: width.min(left), ..line }),
            Width::Number(width) if width <= left => {
                (Line::from(cell).right_aligned(), Rect { x, width, ..line })
            }
            Width::Rest if left > 4 => (cell.into(), Rect { x: x + 1, width: left - 1, ..line }),
            _ => return,
        };
        put(text, place, buffer);
        x = place.right().saturating_add(1);
    }
}

/// Marks text that had to be cut.
fn put(text: Line<'_>, place: Rect, buffer: &mut Buffer) {
    let cut = text.width() > place.width.into() && place.width > 0;
    let text = if cut { text.left_aligned() } else { text };
    text.render(Rect { width: place.width - u16::from(cut), ..place }, buffer);
    if cut {
        buffer[(place.right() - 1, place.y)].set_char('…');
    }
}

/// The screen as text.
pub(super) fn text(buffer: &Buffer) -> String {
    let lines = buffer.content.chunks(usize::from(buffer.area.width).max(1));
    let lines = lines.map(|cells| cells.iter().map(|cell| cell.symbol()).collect::<String>());
    lines.map(|line| format!("{}\n", line.trim_end())).collect()
}

/// What `--once` prints.
pub(super) fn plain(model: &Model) -> String {
    let mut buffer = Buffer::empty(PLAIN);
    View::default().body(model, PLAIN, &mut buffer);
    format!("{}\n", text(&buffer).trim_end())
}
