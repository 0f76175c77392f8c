//! The fields that a grid reads, and a grid that reads them only as far as some of its cells need.
//!
//! A grid is a table with a row for each cell of a shape. Its listing says which cells are rows.

use super::changes::History;
use super::column::Column;
use super::listing::Listing;
use super::table::Grid;
use crate::boxes::{Condition, Ranges, ranges_in};
use crate::field::{Counting, Field, Held, Input, Stored, Uses};

impl Grid {
    /// The fields behind the listing and the columns `used`. If there are none, the first field gives the shape.
    pub fn fields(&self, used: &[usize]) -> Vec<Field> {
        let stored = |stored: &Stored| Field::new(stored.clone());
        let mut fields = match &self.listing {
            Listing::Every => Vec::new(),
            Listing::Set(own) => vec![stored(own)],
            Listing::History(History(states)) => states.iter().map(stored).collect(),
            Listing::Diff(diff) => vec![stored(&diff.old), stored(&diff.new)],
            Listing::Chunks(rows) => vec![stored(&Stored::raw(rows.tensor.clone()))],
            Listing::Nearest(search) => vec![search.field.clone(), search.vectors.clone()],
        };

        let field_of =
            |column: &Column| if let Column::Cells(placed) = column { Some(placed.field.clone()) } else { None };
        fields.extend(used.iter().filter_map(|&column| field_of(&self.columns[column])));
        if fields.is_empty() {
            fields.extend(self.columns.iter().find_map(field_of));
        }
        fields
    }

    /// The sparse tensor whose set cells are the rows, as an input of the grid's cells.
    pub fn listing_input(&self) -> Option<Input> {
        let Listing::Set(stored) = &self.listing else { return None };
        Some(Input { field: Field::new(stored.clone()), axes: (0..self.shape.len()).map(Uses::same).collect() })
    }

    /// What a column's value in each cell comes from; `None` if that cannot be told.
    pub fn inputs_of(&self, column: usize) -> Option<Vec<Input>> {
        let along = |axis: usize, field: Field| Input { field, axes: vec![Uses::same(axis)] };
        let indices =
            |axis: usize, offset: i64| along(axis, Field::new(Counting { shape: [self.shape[axis]], offset }));
        Some(match &self.columns[column] {
            Column::Constant(value) => {
                vec![Input { field: Held::whole("a constant", &[], value.clone()), axes: Vec::new() }]
            }
            &Column::Index { axis, offset } => vec![indices(axis, offset)],
            Column::Labels { axis, values } => {
                vec![along(*axis, Held::whole("labels", &[values.len() as u64], values.clone()))]
            }
            Column::Cells(placed) => vec![placed.input()],
            Column::Listed(..) => vec![self.listing_input()?],
            Column::Position(strides) => {
                let strides = Held::whole(
                    "strides",
                    &[strides.len() as u64],
                    std::sync::Arc::new(arrow::array::Int64Array::from(strides.clone())),
                );
                let all = Uses::Fixed(vec![0..self.shape.len() as u64; 1]);
                let each = (0..self.shape.len()).map(|axis| indices(axis, 0));
                each.chain([Input { field: strides, axes: vec![all] }]).collect()
            }
        })
    }

    /// A copy with only the rows that have the `wanted` steps on each axis, whose columns `used` compute no more than those
    /// rows need.
    pub fn narrowed(&self, wanted: &[Ranges], used: &[usize]) -> Grid {
        let mut grid = self.clone();
        grid.boxes = self.boxes.restricted(&Condition(vec![wanted.iter().cloned().enumerate().collect()]));
        let steps = Vec::from_iter((0..self.shape.len()).map(|axis| ranges_in(&grid.boxes.steps(axis))));
        for &column in used {
            if let Column::Cells(placed) = &mut grid.columns[column] {
                placed.field = placed.input().narrowed(&steps);
            }
        }
        grid
    }
}
