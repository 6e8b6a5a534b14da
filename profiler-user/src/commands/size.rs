//! Parses amounts of memory or disk space on the command line.

pub fn bytes(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_uppercase();
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|known| *known == unit.trim_end_matches('B').trim_end_matches('I'));
    let bytes = number
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1024f64.powi(power as i32));
    bytes
        .filter(|bytes| *bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or("write a size such as 500M or 2G")
}

#[test]
fn units_are_powers_of_1024_however_they_are_spelled() {
    assert_eq!(
        ["512", "1.5k", "2MiB", "1GB"].map(|text| bytes(text).unwrap()),
        [512, 1536, 2 << 20, 1 << 30]
    );
    assert!(["", "0", "-1M", "M", "1X", "inf"].iter().all(|text| bytes(text).is_err()));
}
