//! Keys that object_store cannot name, such as those with `//`. One of them would fail a whole listing.

use object_store::client::{HttpError, HttpRequest, HttpResponse};

/// The elements of an object and of its name: on S3 and Google's store, and on Azure.
const ELEMENTS: [[&str; 2]; 2] = [["Contents", "Key"], ["Blob", "Name"]];

pub(super) fn is_listing(request: &HttpRequest) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|pair| ["list-type=2", "comp=list"].contains(&pair)))
}

/// None of them is a lake's.
pub(super) async fn without_odd_keys(response: HttpResponse) -> Result<HttpResponse, HttpError> {
    let (head, body) = response.into_parts();
    let mut listing = String::from_utf8_lossy(&body.bytes().await?).into_owned();
    for [object, name] in ELEMENTS {
        let [start, end, name_start] = [format!("<{object}>"), format!("</{object}>"), format!("<{name}>")];
        let kept = listing.split_inclusive(&end).map(|piece| {
            let Some((before, item)) = piece.split_once(&start) else { return piece };
            let key = item.split_once(&name_start).and_then(|(_, rest)| rest.split('<').next());
            if key.is_some_and(|key| object_store::path::Path::parse(key).is_ok()) { piece } else { before }
        });
        listing = kept.collect();
    }
    Ok(HttpResponse::from_parts(head, listing.into()))
}
