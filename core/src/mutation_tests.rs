//! Checksums normally stop corrupt bytes before the decoders. These go around them.

use ndlake_array::{Cells, DType};

use crate::chunk::codec::table::RowCodec;
use crate::chunk::coder::{Coder, Encoded};
use crate::chunk::content::Content;
use crate::chunk::page::Payload;
use crate::chunk::spec::{Codec, Layout, TensorSpec};
use crate::chunk::zstd;
use crate::delta::actions::from_entry;
use crate::history::entry::RowId;
use crate::rows::row::{Lineage, PackedRow};
use crate::rows::row_index::{IndexedRow, PageAt, decode_index, encode_index};

fn mutated(random: &mut fastrand::Rng, bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let reach = if random.bool() { bytes.len().min(24) } else { bytes.len() };
    let at = random.usize(..reach);
    match random.u8(..4) {
        0 => bytes.truncate(at),
        1 => bytes[at] ^= 1 << random.u8(..8),
        2 => bytes[at] = random.u8(..),
        _ => drop(bytes.splice(at..at, [0xff; 9])),
    }
    bytes
}

fn spec(layout: Layout) -> TensorSpec {
    let (dims, attributes) = Default::default();
    TensorSpec {
        dtype: DType::Float32,
        shape: vec![64, 128],
        fill: vec![0; 4],
        dims,
        attributes,
        layout,
        layout_reason: None,
        codec: Codec::Auto,
    }
}

/// A base, and rows of every codec that the layout has.
fn rows(coder: Coder<'_>, random: &mut fastrand::Rng) -> (Content, Vec<Encoded>) {
    let mut content = |value: &mut dyn FnMut(u64, &mut fastrand::Rng) -> f32| {
        let values = (0..8192).map(|at| value(at, random).to_le_bytes());
        if !coder.spec.layout.is_sparse() {
            return Content::Dense { extent: vec![64, 128], cells: values.flatten().collect() };
        }
        let mut cells = Cells::new(DType::Float32, 2);
        (0..).zip(values).step_by(7).for_each(|(at, value)| cells.push(&[at / 128, at % 128], &value));
        Content::Sparse(cells)
    };
    let smooth = |at: u64| 1.0 + at as f32 / 9000.0;
    let base = content(&mut |at, _| smooth(at));
    let noise = content(&mut |at, random| if at == 7 { f32::NAN } else { random.f32() });
    let near = content(&mut |at, random| if random.u8(..) < 9 { 5.0 } else { smooth(at) });
    let deltas = [&near, &noise].into_iter().filter_map(|content| coder.delta(&base, content).unwrap());
    (base.clone(), [&base, &noise].map(|content| coder.whole(content).unwrap()).into_iter().chain(deltas).collect())
}

#[test]
fn row_decoders_never_panic() {
    let (mut random, mut codecs, mut refused) = (fastrand::Rng::with_seed(7), Vec::new(), 0);
    for spec in [Layout::Ftsf(vec![64, 128]), Layout::Bsgs(vec![64, 128]), Layout::Csf(vec![0, 1])].map(spec) {
        let coder = Coder { spec: &spec, origin: &[0, 0] };
        let (base, rows) = rows(coder, &mut random);
        for row in rows {
            codecs.push(row.codec);
            let base = matches!(row.codec, RowCodec::Subtract | RowCodec::Patch | RowCodec::Changes).then_some(&base);
            for _ in 0..400 {
                let mut pages = row.pages.clone();
                let page = &mut pages[random.usize(..row.pages.len())];
                if page.plain_len == 0 {
                    page.body = mutated(&mut random, &page.body).into();
                } else {
                    let plain = mutated(&mut random, &zstd::decompress(&page.body, page.plain_len).unwrap());
                    (page.plain_len, page.body) = (plain.len(), zstd::compress(&plain).unwrap().into());
                }
                let decoded = Payload::unpack(row.codec, &pages)
                    .and_then(|payload| coder.decode(row.codec, &row.extent, &payload, base.cloned()));
                refused += usize::from(decoded.is_err());
            }
        }
    }
    assert!(RowCodec::ALL[1..].iter().all(|codec| codecs.contains(codec)), "{codecs:?}");
    assert!(refused > 1500, "{refused}");
}

#[test]
fn index_and_log_decoders_never_panic() {
    let (mut random, spec) = (fastrand::Rng::with_seed(8), spec(Layout::Csf(vec![0, 1])));
    let coder = Coder { spec: &spec, origin: &[0, 0] };
    let indexed = |encoded| {
        let row = PackedRow::new(
            5,
            RowId::default(),
            coder,
            encoded,
            Lineage { chain: vec![RowId::default()], ..Lineage::default() },
        );
        let at = |page: &crate::codec::page::Page| PageAt {
            column: page.column,
            offset: 4,
            len: 9,
            values: page.values,
            plain_len: page.plain_len,
        };
        IndexedRow { pages: row.pages.iter().map(at).collect(), header: row.header }
    };
    let index = encode_index(&rows(coder, &mut random).1.into_iter().map(indexed).collect::<Vec<_>>()).unwrap();
    let mut input = crate::codec::wire::Reader(&index);
    let len = input.varint().unwrap() as usize;
    let plain = zstd::decompress(input.0, len).unwrap();
    let entry =
        br#"{"add":{"path":"a","partitionValues":{"kind":"csf"},"size":1,"modificationTime":2,"dataChange":true}}"#;
    assert!(decode_index(&index, 100).is_ok() && from_entry(entry).is_ok());
    let mut refused = 0;
    for _ in 0..2000 {
        let (plain, mut index) = (mutated(&mut random, &plain), Vec::new());
        crate::codec::wire::put_varint(&mut index, plain.len() as u64);
        zstd::compress_into(&plain, &mut index).unwrap();
        refused += usize::from(decode_index(&index, 100).is_err())
            + usize::from(from_entry(&mutated(&mut random, entry)).is_err());
    }
    assert!(refused > 2000, "{refused}");
}
