//! Keeps 100 vectors of 4,000 bytes, and drops 300 strings of that size.

#[inline(never)]
fn keep() {
    std::hint::black_box(vec![0u8; 4000].leak());
}

#[inline(never)]
fn discard() {
    std::hint::black_box(String::with_capacity(4000));
}

fn main() {
    (0..400).for_each(|round| if round % 4 == 0 { keep() } else { discard() });
}
