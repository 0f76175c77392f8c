//! Pages, codecs and the row index.

use ndlake_array::{Cells, DType, LinkedFile, Piece, Region, Stamp};

use crate::chunk::codec::link;
use crate::chunk::codec::table::{FeatureSet, RowCodec};
use crate::chunk::coder::{Coder, Encoded};
use crate::chunk::content::Content;
use crate::chunk::page::{Page, Payload};
use crate::chunk::spec::{Codec, Layout, TensorSpec};
use crate::chunk::wire::{Reader, put_varint};
use crate::chunk::zstd;
use crate::history::entry::RowId;
use crate::mutation::survives;
use crate::rows::row::{Lineage, PackedRow};
use crate::rows::row_index::{IndexedRow, PageAt, decode_index, encode_index};

fn spec(layout: Layout) -> TensorSpec {
    let (dims, attributes) = Default::default();
    TensorSpec {
        offset: Vec::new(),
        dtype: DType::Float32,
        shape: vec![64, 128],
        fill: vec![0; 4],
        dims,
        attributes,
        layout,
        layout_reason: None,
        codec: Codec::Auto,
        tolerance: None,
        derived: None,
        step_ids: Vec::new(),
    }
}

/// A base, and rows of every codec that the layout has.
fn rows(coder: Coder<'_>) -> (Content, Vec<Encoded>) {
    let mut random = fastrand::Rng::with_seed(7);
    let features = FeatureSet::new();
    let mut content = |value: &mut dyn FnMut(u64, &mut fastrand::Rng) -> f32| {
        let values = (0..8192).map(|at| value(at, &mut random).to_le_bytes());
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
    let levels = content(&mut |at, random| if at % 50 < 20 { 1e20 } else { f32::from(random.u8(..40)) / 10.0 });
    let all = crate::delta::features::known();
    let deltas = [&near, &noise].into_iter().filter_map(|content| coder.delta(&base, content, &features).unwrap());
    (
        base.clone(),
        [(&base, &features), (&noise, &features), (&base, &all), (&levels, &all)]
            .map(|(content, features)| coder.whole(content, features).unwrap())
            .into_iter()
            .chain(deltas)
            .collect(),
    )
}

#[test]
fn pages_and_codecs() {
    let raw = TensorSpec { codec: Codec::Raw, ..spec(Layout::Ftsf(vec![64, 128])) };
    let open = TensorSpec { codec: Codec::Open, ..raw.clone() };
    let specs = [Layout::Ftsf(vec![64, 128]), Layout::Bsgs(vec![64, 128]), Layout::Csf(vec![0, 1])].map(spec);
    let mut pages = Vec::new();
    for coder in specs.iter().chain([&raw, &open]).map(|spec| Coder { spec, origin: &[0, 0] }) {
        let (base, rows) = rows(coder);
        for row in rows.into_iter().map(std::rc::Rc::new) {
            pages.extend(
                (0..row.pages.len()).map(|page| (coder, row.codec.is_delta().then(|| base.clone()), row.clone(), page)),
            );
        }
    }
    let missing = RowCodec::all().filter(|codec| {
        !["counting", "link"].contains(&codec.name()) && !pages.iter().any(|page| page.2.codec == *codec)
    });
    assert_eq!(Vec::from_iter(missing), []);
    survives(5000, |mutation| {
        let (coder, base, row, index) = &pages[mutation.pick(pages.len())];
        let mut pages = row.pages.clone();
        let page = &mut pages[*index];
        if page.plain_len == 0 {
            page.body = mutation.of_bytes(&page.body).into();
        } else {
            let plain = mutation.of_bytes(&zstd::decompress(&page.body, page.plain_len).unwrap());
            (page.plain_len, page.body) = (plain.len(), zstd::compress(&plain).unwrap().into());
        }
        Payload::unpack(row.codec.form(), &pages)
            .and_then(|payload| coder.decode(row.codec, &row.extent, &payload, base.clone()))
            .is_ok()
    });
}

#[test]
fn links() {
    let file = LinkedFile { url: "/a".into(), stamp: Stamp { size: 1 << 40, ..Stamp::default() } };
    let mut packed = Piece::bare(file.into(), 77, Region::whole(&[40, 128]), 4);
    let part = Region { origin: vec![30, 5], extent: vec![20, 9] };
    let bare = packed.clone().permuted(&[1, 0]).cropped(&Region::whole(&[64, 128]), 4).unwrap();
    packed.filters = ["delta int16 float32".to_owned(), "hdf5 2 4".to_owned()].into();
    let payload = link::payload_of(&[bare, packed, Piece::constant(part.clone(), vec![1; 4])]).unwrap();
    survives(5000, |mutation| {
        let pieces =
            link::pieces_of(&Payload::Bytes(mutation.of_bytes(payload.bytes().unwrap()).into()), &[64, 128], 4);
        for piece in pieces.iter().flatten().filter_map(|piece| piece.cropped(&part, 4)) {
            assert!(piece.start + piece.span(4) <= piece.size);
            piece.filters.iter().for_each(|filter| drop(filter.parse::<crate::Filter>()));
        }
        pieces.is_ok()
    });
}

#[test]
fn the_row_index() {
    let spec = spec(Layout::Csf(vec![0, 1]));
    let coder = Coder { spec: &spec, origin: &[0, 0] };
    let indexed = |encoded| {
        let row = PackedRow::new(
            crate::history::ids::TensorId(5),
            RowId::default(),
            coder,
            encoded,
            Lineage { chain: vec![RowId::default()], ..Lineage::default() },
        );
        let at = |page: &Page| PageAt {
            column: page.column,
            offset: 4,
            len: 9,
            values: page.values,
            plain_len: page.plain_len,
        };
        IndexedRow { pages: row.pages.iter().map(at).collect(), header: row.header, parts: row.parts }
    };
    let index = encode_index(&rows(coder).1.into_iter().map(indexed).collect::<Vec<_>>()).unwrap();
    let mut input = Reader(&index);
    let len = input.varint().unwrap() as usize;
    let plain = zstd::decompress(input.0, len).unwrap();
    survives(3000, |mutation| {
        if mutation.pick(8) == 0 {
            return decode_index(&mutation.of_bytes(&index), 100).is_ok();
        }
        let plain = mutation.of_bytes(&plain);
        let mut index = Vec::new();
        put_varint(&mut index, plain.len() as u64);
        zstd::compress_into(&plain, &mut index).unwrap();
        decode_index(&index, 100).is_ok()
    });
}
