//! The headline figures as an SVG: a group of bars for each, scaled to its longest, with the range of the runs.

use crate::report::{Table, quantile, rounded};

/// The scenario and figure of each group.
const HEADLINES: [(&str, &str); 9] = [
    ("life", "Life"),
    ("life", "Provision"),
    ("life", "Attach"),
    ("life", "Detach"),
    ("life", "Delete"),
    ("life", "Sidecar CPU"),
    ("life", "API writes a volume"),
    ("memory", "Peak memory"),
    ("memory", "Start to first new volume"),
];
const COLOURS: [&str; 3] = ["#1f6feb", "#8c959f", "#d0d7de"];
const LEFT: f64 = 190.0;
const LONGEST: f64 = 370.0;
const BAR: usize = 16;

pub fn draw(tables: &[Table]) -> String {
    let (mut body, mut y) = (String::new(), 36);
    for (scenario, figure) in HEADLINES {
        let Some(table) = tables.iter().find(|table| table.scenario == scenario) else { continue };
        let Some(row) = table.rows.iter().find(|row| row.figure == figure) else { continue };
        let scale = LONGEST / row.samples.iter().flatten().fold(f64::MIN_POSITIVE, |most, value| value.max(most));
        body += &format!("<text x='12' y='{}' font-weight='bold'>{figure}</text>\n", y + 11);
        body += &format!("<text x='12' y='{}' fill='#59636e'>{} volumes</text>\n", y + 11 + BAR, table.size);
        for ((samples, name), colour) in row.samples.iter().zip(&table.contenders).zip(COLOURS) {
            if samples.is_empty() {
                continue;
            }
            let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(samples, share));
            let (width, from, to) = (median * scale, LEFT + least * scale, LEFT + most * scale);
            body += &format!("<rect x='{LEFT}' y='{y}' width='{width:.1}' height='14' fill='{colour}'/>\n");
            body += &format!("<path d='M{from:.1} {}H{to:.1}' stroke='#1f2328'/>\n", y + 7);
            let value = format!("{} {}", rounded(median), row.unit);
            body += &format!("<text x='{:.1}' y='{}'>{}, {name}</text>\n", to + 6.0, y + 11, value.trim_end());
            y += BAR;
        }
        y += if row.samples.len() == 1 { 2 * BAR } else { BAR };
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='{y}' font-family='sans-serif' font-size='12'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='12' y='20' fill='#59636e'>Shorter is better. Bars are medians, and lines the range of the runs.</text>\n\
         {body}</svg>\n"
    )
}
