//! Spends a moment in a generic Rust function.

mod shop {
    #[inline(never)]
    pub fn checksum<T: AsRef<[u8]>>(bytes: T) -> u64 {
        let mut sum = 0u64;
        for round in 0..300_000_000 {
            sum = std::hint::black_box(sum + u64::from(bytes.as_ref()[round % 32]));
        }
        sum
    }
}

fn main() {
    std::hint::black_box(shop::checksum([1u8; 32]));
}
