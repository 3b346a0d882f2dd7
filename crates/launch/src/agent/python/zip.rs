//! The least of the zip format that Python imports from.

/// An archive of `files`, not compressed.
pub(super) fn archive(files: &[(&str, &[u8])]) -> Vec<u8> {
    const FIRST_DAY: u32 = 0x21 << 16;
    let words =
        |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let (mut body, mut index) = (Vec::new(), Vec::new());
    for (name, content) in files {
        let (len, name_len) = (content.len() as u32, name.len() as u32);
        // From the version that is needed up to the length of the extra field, in both headers.
        let facts =
            [&[10, 0][..], &words(&[0, FIRST_DAY, crc32fast::hash(content), len, len, name_len])];
        let (facts, name, start) = (facts.concat(), name.as_bytes(), words(&[body.len() as u32]));
        body.extend([b"PK\x03\x04", &facts[..], name, content].concat());
        index.extend([b"PK\x01\x02\x0a\x00", &facts[..], &[0; 10], &start, name].concat());
    }
    let counts = files.len() as u32 * 0x0001_0001;
    let end = words(&[0, counts, index.len() as u32, body.len() as u32]);
    [&body[..], &index, b"PK\x05\x06", &end, &[0; 2]].concat()
}
