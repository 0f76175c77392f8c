//! CSF coordinates: a tree with one level per axis. `fids[l]` holds the coordinate of each node of
//! level `l`, and the children of its node `i` are `fptr[l][i]..fptr[l][i + 1]` of the next level.

use ndlake_array::{Cells, Result, fail};

pub(crate) fn tree(cells: &Cells, rank: usize) -> (Vec<Vec<i64>>, Vec<Vec<i64>>) {
    let mut fptr = vec![Vec::new(); rank - 1];
    let mut fids = vec![Vec::new(); rank];
    let mut previous: &[u64] = &[];
    for point in cells.coords().chunks_exact(rank) {
        let shared = previous.iter().zip(point).take_while(|(a, b)| a == b).count();
        for level in shared..rank {
            if level + 1 < rank {
                fptr[level].push(fids[level + 1].len() as i64);
            }
            fids[level].push(point[level] as i64);
        }
        previous = point;
    }
    fptr.iter_mut().zip(&fids[1..]).for_each(|(pointers, children)| pointers.push(children.len() as i64));
    if cells.is_empty() { Default::default() } else { (fptr, fids) }
}

pub(crate) fn coordinates(fptr: &[Vec<i64>], fids: &[Vec<i64>], count: usize, rank: usize) -> Result<Vec<u64>> {
    if count == 0 && fids.is_empty() {
        return Ok(Vec::new());
    }
    let spans_children = |(level, pointers): (usize, &Vec<i64>)| {
        let ends = (pointers.first(), pointers.last()) == (Some(&0), Some(&(fids[level + 1].len() as i64)));
        ends && pointers.len() == fids[level].len() + 1 && pointers.is_sorted_by(|a, b| a < b)
    };
    if fids.len() != rank
        || fptr.len() + 1 != rank
        || fids[rank - 1].len() != count
        || !fptr.iter().enumerate().all(spans_children)
    {
        fail!(Damaged, "the levels of a fibre tree do not fit together");
    }
    let mut coords = vec![0; count * rank];
    // For each node of the current level, its first cell; then the number of cells.
    let mut starts: Vec<usize> = (0..=count).collect();
    for level in (0..rank).rev() {
        if let Some(pointers) = fptr.get(level) {
            starts = pointers.iter().map(|&child| starts[child as usize]).collect();
        }
        for (cells, &id) in starts.windows(2).zip(&fids[level]) {
            (cells[0]..cells[1]).for_each(|cell| coords[cell * rank + level] = id as u64);
        }
    }
    Ok(coords)
}
