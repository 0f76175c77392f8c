//! The coordinates of a row in the layout CSF (compressed sparse fibres): a tree with one level for each axis, whose
//! leaves are the cells.
//!
//! `fids[l]` holds the coordinate of each node of level `l`. The children of its node `i` are the nodes
//! `fptr[l][i]..fptr[l][i + 1]` of the next level.

use ndlake_array::{Cells, Result, fail};

/// The tree of sorted cells, as `(fptr, fids)`. Both are empty if there are no cells.
pub(crate) fn tree(cells: &Cells, rank: usize) -> (Vec<Vec<i64>>, Vec<Vec<i64>>) {
    let mut fptr = vec![Vec::new(); rank - 1];
    let mut fids = vec![Vec::new(); rank];
    let mut previous: &[u64] = &[];
    for point in cells.coords().chunks_exact(rank) {
        // A cell adds a node at each level from the first where it differs from the previous cell.
        let shared = previous.iter().zip(point).take_while(|(a, b)| a == b).count();
        for level in shared..rank {
            if level + 1 < rank {
                fptr[level].push(fids[level + 1].len() as i64);
            }
            fids[level].push(point[level] as i64);
        }
        previous = point;
    }

    for (pointers, children) in fptr.iter_mut().zip(&fids[1..]) {
        pointers.push(children.len() as i64);
    }
    if cells.is_empty() { Default::default() } else { (fptr, fids) }
}

/// The inverse of [`tree`]: the coordinates of `count` cells, one point after another.
pub(crate) fn coordinates(fptr: &[Vec<i64>], fids: &[Vec<i64>], count: usize, rank: usize) -> Result<Vec<u64>> {
    if count == 0 && fids.is_empty() {
        return Ok(Vec::new());
    }

    let spans_children = |(level, pointers): (usize, &Vec<i64>)| {
        let children = fids[level + 1].len() as i64;
        pointers.first() == Some(&0)
            && pointers.last() == Some(&children)
            && pointers.len() == fids[level].len() + 1
            && pointers.is_sorted_by(|a, b| a < b)
    };
    if fids.len() != rank
        || fptr.len() + 1 != rank
        || fids[rank - 1].len() != count
        || !fptr.iter().enumerate().all(spans_children)
    {
        fail!(Damaged, "the levels of a fibre tree do not fit together");
    }

    let mut coords = vec![0; count * rank];
    // The index of the first cell below each node of the current level, followed by the number of cells.
    let mut starts: Vec<usize> = (0..=count).collect();
    for level in (0..rank).rev() {
        if let Some(pointers) = fptr.get(level) {
            starts = pointers.iter().map(|&child| starts[child as usize]).collect();
        }
        for (cells, &id) in starts.windows(2).zip(&fids[level]) {
            for cell in cells[0]..cells[1] {
                coords[cell * rank + level] = id as u64;
            }
        }
    }
    Ok(coords)
}
