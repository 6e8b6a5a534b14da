//! Writes a large text that repeats the same few pieces, without holding all of it in memory.

use std::io::{self, Write};

const BLOCK_BYTES: usize = 32;
const BUFFER_BYTES: usize = 256 << 10;

/// A piece of text, padded to blocks of one size. Such blocks are copied inline, whereas musl's
/// `memcpy` is slow for short texts.
#[derive(Default)]
pub struct Piece {
    blocks: Vec<[u8; BLOCK_BYTES]>,
    length: usize,
}

impl Piece {
    pub fn set(&mut self, parts: &[&str]) {
        self.length = parts.iter().map(|part| part.len()).sum();
        self.blocks.resize(self.length.div_ceil(BLOCK_BYTES), [0; BLOCK_BYTES]);
        let mut rest = self.blocks.as_flattened_mut();
        for part in parts {
            let place;
            (place, rest) = rest.split_at_mut(part.len());
            place.copy_from_slice(part.as_bytes());
        }
    }
}

pub struct Pieces<'a> {
    out: &'a mut dyn Write,
    buffer: Vec<u8>,
}

impl<'a> Pieces<'a> {
    pub fn new(out: &'a mut dyn Write) -> Self {
        Self { out, buffer: Vec::with_capacity(2 * BUFFER_BYTES) }
    }

    pub fn put<'p>(&mut self, pieces: impl IntoIterator<Item = &'p Piece>) -> io::Result<()> {
        for piece in pieces {
            let end = self.buffer.len() + piece.length;
            piece.blocks.iter().for_each(|block| self.buffer.extend_from_slice(block));
            self.buffer.truncate(end);
        }
        if self.buffer.len() >= BUFFER_BYTES {
            self.out.write_all(&self.buffer)?;
            self.buffer.clear();
        }
        Ok(())
    }

    pub fn finish(self) -> io::Result<()> {
        self.out.write_all(&self.buffer)
    }
}

#[test]
fn pieces_of_every_length_come_out_joined() {
    let texts = Vec::from_iter((0..1000).map(|length| "é".repeat(length / 2) + &"x"[..length % 2]));
    let (mut written, mut piece) = (Vec::new(), Piece::default());
    let mut pieces = Pieces::new(&mut written);
    for text in texts.iter().chain(texts.iter().rev()) {
        piece.set(&[text, "."]);
        pieces.put([&piece]).unwrap();
    }
    pieces.finish().unwrap();
    let expected = texts.iter().chain(texts.iter().rev()).flat_map(|text| [text, "."]);
    assert!(written == String::from_iter(expected).into_bytes());
}
