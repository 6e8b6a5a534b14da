//! Summarizes repeated measurements.

pub struct Spread(Vec<f64>);

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    pub fn median(&self) -> f64 {
        (self.0[self.0.len() / 2] + self.0[(self.0.len() - 1) / 2]) / 2.0
    }
}

pub fn heading(title: &str, ours: &str, peer: &str) {
    println!("\n{title}\n  {:<38}{ours:>10}{peer:>10}   ratio: median (least to most)", "");
}

/// Prints one line of a table. Each pair has bpfprof's figure and the peer's from one round.
pub fn row(measure: &str, pairs: &[(f64, f64)], target: Option<f64>) {
    let ours = Spread::of(pairs.iter().map(|pair| pair.0)).median();
    let peer = Spread::of(pairs.iter().map(|pair| pair.1)).median();
    let ratios = Spread::of(pairs.iter().map(|(ours, peer)| ours / peer));
    let (ratio, least, most) = (ratios.median(), ratios.0[0], ratios.0[pairs.len() - 1]);
    let verdict = target.map_or(String::new(), |target| verdict(target, ratio <= target));
    let digits = if peer >= 50.0 { 0 } else { 3 };
    println!(
        "  {measure:<38}{ours:>10.digits$}{peer:>10.digits$}   {ratio:.2} ({least:.2} to {most:.2}){verdict}"
    );
}

pub fn verdict(target: f64, is_met: bool) -> String {
    format!("  target {target}: {}", if is_met { "met" } else { "MISSED" })
}
