//! The requests that wait in one lane, and the choice of the next batch among them.
//!
//! The first in rank always runs next, so none starves. Others of its kind join it: by priority,
//! and then those whose lengths are nearest. No step looks through all that wait.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::Request;
use super::pace::Pace;
use crate::plan::{Batcher, Fit, Kind, Tally};

/// So many priorities in a row may have nothing for a batch before it goes as it is.
const MOST_BARREN_LEVELS: usize = 16;

pub type Pieces = SmallVec<Piece, 1>;

/// Rows of a request. One that is not batched counts as one row.
pub struct Piece {
    pub request: Arc<Request>,
    pub rows: Range<usize>,
    /// Whether it has waited enough for a fuller batch.
    pub is_ripe: bool,
    /// Whether it would probably miss its deadline.
    is_late: bool,
}

/// The priority, and whether it is late.
type Level = (Reverse<i64>, bool);
/// The order within a level, and the first row.
type Turn = (u64, usize);
const FIRST_TURN: Turn = (0, 0);
const LAST_TURN: Turn = (u64::MAX, usize::MAX);

#[derive(Default)]
pub struct Line {
    by_rank: BTreeMap<(Level, Turn), Piece>,
    /// Those that can share a run: by kind, level, class and turn.
    by_fit: BTreeSet<(Kind, Level, usize, Turn)>,
    pub rows: usize,
    pub ripe: usize,
}

/// Among the late, the newest has the best chance.
fn rank(request: &Request, is_late: bool, row: usize) -> (Level, Turn) {
    let order = if is_late { !request.turn } else { request.turn };
    ((Reverse(request.priority), is_late), (order, row))
}

impl Piece {
    pub fn whole(request: Arc<Request>, is_ripe: bool) -> Self {
        Self { rows: 0..request.rows(), request, is_ripe, is_late: false }
    }

    pub fn elements(&self) -> usize {
        self.request.elements / self.request.rows().max(1) * self.rows.len()
    }

    fn shareable_fit(&self) -> Option<&Fit> {
        self.request.fit.as_ref().filter(|fit| fit.limit > 1)
    }

    /// Under overload, the oldest request would always start just too late to be of use.
    fn turns_late(&self, now: &LazyCell<Instant>, pace: &Pace) -> bool {
        let is_near = |deadline| deadline < **now + pace.lead(self.elements());
        !self.is_late && self.request.deadline.is_some_and(is_near)
    }
}

impl Line {
    pub fn len(&self) -> usize {
        self.by_rank.len()
    }

    /// The highest priority that waits.
    pub fn urgency(&self) -> Option<Reverse<i64>> {
        self.by_rank.keys().next().map(|((priority, _), _)| *priority)
    }

    pub fn last(&self) -> Option<&Piece> {
        self.by_rank.values().next_back()
    }

    pub fn insert(&mut self, piece: Piece) {
        let (level, turn) = rank(&piece.request, piece.is_late, piece.rows.start);
        if let Some(fit) = piece.shareable_fit() {
            self.by_fit.insert((fit.kind.clone(), level, fit.class, turn));
        }
        self.rows += piece.rows.len();
        self.ripe += usize::from(piece.is_ripe);
        self.by_rank.insert((level, turn), piece);
    }

    fn remove(&mut self, (level, turn): (Level, Turn)) -> Piece {
        let piece = self.by_rank.remove(&(level, turn)).expect("it is in the line");
        if let Some(fit) = piece.shareable_fit() {
            self.by_fit.remove(&(fit.kind.clone(), level, fit.class, turn));
        }
        self.rows -= piece.rows.len();
        self.ripe -= usize::from(piece.is_ripe);
        piece
    }

    pub fn withdraw(&mut self, request: &Request) -> Pieces {
        let of = |is_late| rank(request, is_late, 0)..=rank(request, is_late, usize::MAX);
        let found = [false, true].into_iter().flat_map(|is_late| self.by_rank.range(of(is_late)));
        let ranks: SmallVec<_, 1> = found.map(|(&rank, _)| rank).collect();
        ranks.into_iter().map(|rank| self.remove(rank)).collect()
    }

    pub fn into_pieces(self) -> impl Iterator<Item = Piece> {
        self.by_rank.into_values()
    }

    /// Leaves in the line what is over `most` rows.
    fn remove_rows(&mut self, rank: (Level, Turn), most: usize) -> Piece {
        let mut piece = self.remove(rank);
        if piece.rows.len() > most {
            let (cut, request) = (piece.rows.start + most, piece.request.clone());
            self.insert(Piece { request, rows: cut..piece.rows.end, is_ripe: true, ..piece });
            piece.rows.end = cut;
        }
        piece
    }

    fn postpone(&mut self, rank: (Level, Turn)) {
        let piece = self.remove(rank);
        self.insert(Piece { is_late: true, ..piece });
    }

    /// The line must not be empty.
    pub fn take(&mut self, batcher: Option<&Batcher>, pace: &Pace) -> Pieces {
        let now: LazyCell<Instant> = LazyCell::new(Instant::now);
        let first = loop {
            let (&rank, piece) = self.by_rank.first_key_value().expect("a request waits");
            if self.len() == 1 || !piece.turns_late(&now, pace) {
                break self
                    .remove_rows(rank, piece.request.fit.as_ref().map_or(1, |fit| fit.limit));
            }
            self.postpone(rank);
        };
        let mut pieces = Pieces::new();
        if let (Some(batcher), Some(fit), false) =
            (batcher, first.shareable_fit(), self.by_fit.is_empty())
        {
            let mut tally = batcher.begin(fit, first.rows.len());
            let (mut passed, mut barren) = ((Reverse(i64::MAX), false), 0);
            let mut after = (fit.kind.clone(), passed, 0, FIRST_TURN);
            while let Some(&(_, level, ..)) =
                (self.by_fit.range((Excluded(&after), Unbounded)).next()).filter(|next| {
                    next.0 == fit.kind && tally.room() > 0 && barren < MOST_BARREN_LEVELS
                })
            {
                let count = pieces.len();
                self.fill(&mut pieces, &mut tally, (fit, level), |piece| {
                    piece.turns_late(&now, pace)
                });
                (passed, barren) = (level, if pieces.len() > count { 0 } else { barren + 1 });
                after = (after.0, passed, usize::MAX, LAST_TURN);
            }
        }
        pieces.insert(0, first);
        pieces
    }

    /// Adds pieces of one level, outward from the class of the first.
    fn fill(
        &mut self,
        pieces: &mut Pieces,
        tally: &mut Tally,
        (first, level): (&Fit, Level),
        turns_late: impl Fn(&Piece) -> bool,
    ) {
        let key = |class| (first.kind.clone(), level, class, FIRST_TURN);
        let (start, middle, end) = (key(0), key(first.class), key(usize::MAX));
        let mut is_open = [true; 2];
        while tally.room() > 0 {
            let shorter = || {
                let class = self.by_fit.range(&start..&middle).next_back()?.2;
                self.by_fit.range(&key(class)..).next()
            };
            let longer = || self.by_fit.range(&middle..&end).next();
            let nearest = [is_open[0].then(shorter).flatten(), is_open[1].then(longer).flatten()];
            is_open = nearest.map(|found| found.is_some());
            let found =
                nearest.into_iter().enumerate().filter_map(|(side, found)| Some((side, found?)));
            let Some((side, &(.., turn))) = found.min_by_key(|(_, it)| it.2.abs_diff(first.class))
            else {
                return;
            };
            let piece = &self.by_rank[&(level, turn)];
            let fit = piece.request.fit.as_ref().expect("it can share a run");
            // Only a request that has to be split is.
            let most = if piece.request.is_split() { tally.room() } else { usize::MAX };
            if turns_late(piece) {
                self.postpone((level, turn));
            } else if tally.admit(fit, piece.rows.len().min(most)) {
                pieces.push(self.remove_rows((level, turn), most));
            } else {
                is_open[side] = false;
            }
        }
    }
}
