//! An aggregate over a frame of steps along one axis, for each cell: SQL's window functions, and running totals.
//!
//! A step is an index along that axis, and a frame is a range of steps. A line is the cells that differ only in their
//! step. A state is the unfinished totals of some lines. A running total goes on from the state that the previous chunk
//! of the same lines has left, which is called a carry.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use ndlake_array::volume;
use ndlake_core::{Region, Result, Selection};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::halo::chunks_with_halo;
use crate::arrays::{joined, owned, selected};
use crate::boxes::Ranges;
use crate::context::{Context, PIECE_CELLS};
use crate::field::{Field, Input, Operator, Reach, Uses, by_boxes};
use crate::reduce::{Aggregate, Reducer, Sliding};
use crate::wire;

/// The running totals of some lines, up to and including one step.
struct Carry {
    /// That step of those lines.
    region: Region,
    state: Vec<ArrayRef>,
}

/// A field with an aggregate of `inputs` over each cell's frame along `axis`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Frames {
    inputs: Vec<Field>,
    function: Aggregate,
    axis: usize,
    /// The frame of each step. Neither the starts nor the ends descend. `None` means a running total, whose frame is
    /// all steps up to and including the current one.
    frames: Option<Arc<[Range<u64>]>>,
    #[serde(with = "wire::data_type")]
    data_type: DataType,
    chunks: Vec<u64>,
    /// The most cells in one buffer.
    room: u64,
    /// The newest carries. Losing one costs time, but changes no bit of the result.
    #[serde(skip)]
    carries: Arc<Mutex<VecDeque<Carry>>>,
}

impl Frames {
    /// `inputs` are the arguments of the aggregate. There is at least one, and all have the same shape.
    pub fn field(
        inputs: Vec<Field>,
        function: Aggregate,
        axis: usize,
        frames: Option<Arc<[Range<u64>]>>,
        room: u64,
    ) -> Result<Field> {
        let reducer = Reducer::new(function, &Vec::from_iter(inputs.iter().map(|input| input.data_type())))?;
        let rank = inputs[0].shape().len();
        let mut halos = vec![0; rank];
        halos[axis] =
            frames.iter().flat_map(|frames| frames.iter()).map(|frame| frame.end - frame.start).max().unwrap_or(0);
        let most_cells = (room * 24 / (8 + reducer.bytes_for(1))).min(room);
        let chunks = chunks_with_halo(&inputs[0], &vec![1; rank], &halos, most_cells)?;
        let data_type = reducer.result_type().clone();
        Ok(Field::new(Frames { inputs, function, axis, frames, data_type, chunks, room, carries: Arc::default() }))
    }

    /// The region of the same lines at other steps.
    fn at(&self, lines: &Region, steps: Range<u64>) -> Region {
        let mut region = lines.clone();
        region.origin[self.axis] = steps.start;
        region.extent[self.axis] = steps.end - steps.start;
        region
    }

    fn read_inputs(&self, region: &Region) -> Result<Vec<ArrayRef>> {
        self.inputs.iter().map(|input| input.read(&Selection::of_region(region))).collect()
    }

    /// The totals of each frame of each line. `inputs` have the cells of `region`, and `frames` count from its start.
    fn slid(
        &self,
        region: &Region,
        inputs: &[ArrayRef],
        frames: &[Range<usize>],
        carry: Option<&[ArrayRef]>,
    ) -> Result<Reducer> {
        let sliding = Sliding {
            outer: volume(&region.extent[..self.axis]) as usize,
            len: region.extent[self.axis] as usize,
            inner: volume(&region.extent[self.axis + 1..]) as usize,
            frames,
            carry,
        };
        let types = Vec::from_iter(inputs.iter().map(|input| input.data_type().clone()));
        Reducer::new(self.function, &types)?.slid(&sliding, inputs)
    }

    /// The results in a region, if each step has its frame in a list.
    fn listed(&self, region: &Region, frames: &[Range<u64>]) -> Result<ArrayRef> {
        let frames = &frames[region.origin[self.axis] as usize..region.end(self.axis) as usize];
        let first = frames[0].start;
        let needed = self.at(region, first..frames[frames.len() - 1].end);
        let relative =
            Vec::from_iter(frames.iter().map(|frame| (frame.start - first) as usize..(frame.end - first) as usize));
        self.slid(&needed, &self.read_inputs(&needed)?, &relative, None)?.take_results(region.volume() as usize)
    }

    fn remember(&self, carry: Carry) {
        let mut carries = self.carries.lock();
        let most = (self.room / carry.region.volume().max(1)).clamp(4, 1 << 12) as usize;
        carries.push_front(carry);
        carries.truncate(most);
    }

    /// The latest remembered state of these lines before `end`, with the first step that it lacks.
    fn latest(&self, lines: &Region, end: u64) -> (u64, Option<Vec<ArrayRef>>) {
        let carries = self.carries.lock();
        let is_usable =
            |carry: &&Carry| carry.region.end(self.axis) <= end && self.at(&carry.region, 0..1) == self.at(lines, 0..1);
        let found = carries.iter().filter(is_usable).max_by_key(|carry| carry.region.origin[self.axis]);
        found.map_or((0, None), |carry| (carry.region.end(self.axis), Some(carry.state.clone())))
    }

    /// The state of these lines after all steps before `end`.
    fn carry(&self, lines: &Region, end: u64) -> Result<Option<Vec<ArrayRef>>> {
        let (mut reached, mut state) = self.latest(lines, end);
        while reached < end {
            ndlake_core::check_interrupt()?;
            let next = end.min((reached + 1).next_multiple_of(self.chunks[self.axis]));
            let region = self.at(lines, reached..next);
            let inputs = self.read_inputs(&region)?;
            // Another thread may have come further meanwhile.
            if let (further, known @ Some(_)) = self.latest(lines, end)
                && further >= next
            {
                reached = further;
                state = known;
                continue;
            }

            let whole = Range { start: 0, end: (next - reached) as usize };
            let mut totals = self.slid(&region, &inputs, &[whole], state.as_deref())?;
            let after = totals.take_state(totals.groups());
            self.remember(Carry { region: self.at(lines, next - 1..next), state: after.clone() });
            state = Some(after);
            reached = next;
        }
        Ok(state)
    }

    /// The running totals in a region.
    fn running(&self, region: &Region) -> Result<ArrayRef> {
        let inputs = self.read_inputs(region)?;
        let mut carry = self.carry(region, region.origin[self.axis])?;

        // Along the first axis the results of consecutive steps can be concatenated. The work then goes a few steps
        // at a time, so that their totals stay in the cache.
        let len = region.extent[self.axis];
        let stride = if self.axis == 0 { (PIECE_CELLS * len / region.volume().max(1)).max(1) } else { len.max(1) };
        let mut results = Vec::new();
        for first in (region.origin[self.axis]..region.end(self.axis)).step_by(stride as usize) {
            let piece = self.at(region, first..region.end(self.axis).min(first + stride));
            let inputs = inputs.iter().map(|input| selected(input, region, &Selection::of_region(&piece)));
            let frames = Vec::from_iter((1..=piece.extent[self.axis] as usize).map(|end| 0..end));
            let mut totals = self.slid(&piece, &inputs.collect::<Result<Vec<_>>>()?, &frames, carry.as_deref())?;
            let state = totals.take_state(totals.groups());
            let last = Selection::of_region(&self.at(region, piece.end(self.axis) - 1..piece.end(self.axis)));
            carry = Some(state.iter().map(|words| selected(words, &piece, &last)).collect::<Result<_>>()?);
            results.push(totals.results_of(state)?);
        }

        if let Some(carry) = carry {
            let last = self.at(region, region.end(self.axis) - 1..region.end(self.axis));
            self.remember(Carry { region: last, state: carry.iter().map(owned).collect::<Result<_>>()? });
        }
        joined(&results, &self.data_type)
    }

    fn used_inputs(&self) -> Vec<Input> {
        let mut axes = Vec::from_iter((0..self.chunks.len()).map(Uses::same));
        axes[self.axis] = match &self.frames {
            Some(frames) => {
                Uses::Listed { axis: self.axis, steps: frames.iter().map(|frame| vec![frame.clone()]).collect() }
            }
            None => Uses::Running { axis: self.axis },
        };
        self.inputs.iter().map(|input| Input { field: input.clone(), axes: axes.clone() }).collect()
    }
}

impl Operator for Frames {
    fn name(&self) -> String {
        format!("frames of {}", self.inputs[0].name())
    }

    fn shape(&self) -> &[u64] {
        self.inputs[0].shape()
    }

    fn data_type(&self) -> DataType {
        self.data_type.clone()
    }

    fn chunks(&self) -> Vec<u64> {
        self.chunks.clone()
    }

    fn prepared(&self, context: &Context) -> Result<Field> {
        let inputs = self.inputs.iter().map(|input| input.prepared(context)).collect::<Result<_>>()?;
        Ok(Field::new(Frames { inputs, carries: Arc::default(), ..self.clone() }))
    }

    fn read(&self, selection: &Selection) -> Result<ArrayRef> {
        by_boxes(self, selection, |region| match &self.frames {
            Some(frames) => self.listed(region, frames),
            None => self.running(region),
        })
    }

    fn reach(&self) -> Option<Reach> {
        Some(Reach::new(&self.function, self.used_inputs()).with_halo(true))
    }

    fn narrowed(&self, wanted: &[Ranges]) -> Option<Field> {
        let inputs = self.used_inputs().iter().map(|input| input.narrowed(wanted)).collect();
        Some(Field::new(Frames { inputs, carries: Arc::default(), ..self.clone() }))
    }
}
