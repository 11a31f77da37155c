//! Line charts as SVG, which stand alone or go inside a page. They need no fonts to be drawn.

mod axis;

use plotters::{coord::Shift, prelude::*};

pub use self::axis::Axis;
use self::axis::Scale;

const WIDTH: u32 = 720;
const PLOT_HEIGHT: u32 = 340;
const LEFT: i32 = 78;
const LEGEND_ROW: i32 = 20;
const FONT: &str = "sans-serif";
/// A generous guess, since the viewer picks the font.
const CHARACTER_WIDTH: i32 = 7;
const MARK_WIDTH: i32 = 11;
const LONGEST_NAME: usize = 80;
/// A line of more points than this has no markers.
const MOST_MARKERS: usize = 40;
const INK: RGBColor = RGBColor(0x22, 0x28, 0x30);
const GRID: RGBColor = RGBColor(0xe4, 0xe7, 0xeb);
/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 8] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x55, 0x55, 0x55),
    RGBColor(0xf0, 0xe4, 0x42),
];

type Drawn = Result<(), Box<dyn std::error::Error>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stroke {
    Solid,
    Dashed,
    Dots,
}

/// Named points. One that its axes cannot show (NaN, or not over 0 on a log axis) is a gap.
#[derive(Clone, Debug)]
pub struct Series {
    name: String,
    points: Vec<(f64, f64)>,
    /// For each point, if it has any.
    labels: Vec<String>,
    stroke: Stroke,
}

impl Series {
    /// A line through the points, in their order.
    pub fn new(name: impl AsRef<str>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let (name, points) = (label(name.as_ref()), points.into_iter().collect());
        Self { name, points, labels: Vec::new(), stroke: Stroke::Solid }
    }

    /// The same, with a short text beside each point that has room for it.
    pub fn labelled(
        name: impl AsRef<str>,
        points: impl IntoIterator<Item = ((f64, f64), String)>,
    ) -> Self {
        let (points, labels): (Vec<_>, _) =
            points.into_iter().map(|(at, text)| (at, label(&text))).unzip();
        Self { labels, ..Self::new(name, points) }
    }

    /// For a limit or an ideal, which was not measured.
    pub fn dashed(self) -> Self {
        Self { stroke: Stroke::Dashed, ..self }
    }

    /// Markers with no line between them.
    pub fn dots(self) -> Self {
        Self { stroke: Stroke::Dots, ..self }
    }
}

/// The chart as one `<svg>` element. Series with nothing to show are left out.
pub fn line_chart(title: &str, x: &Axis, y: &Axis, series: &[Series]) -> String {
    let shows = |point: &(f64, f64)| x.shows(point.0) && y.shows(point.1);
    let series: Vec<_> = series.iter().filter(|series| series.points.iter().any(shows)).collect();
    let points = || series.iter().flat_map(|series| &series.points).filter(|point| shows(point));
    let scales = (x.scale(points().map(|point| point.0)), y.scale(points().map(|point| point.1)));
    let legend = legend_places(&series);
    let height = PLOT_HEIGHT as i32 + legend.last().map_or(0, |place| place.1 + LEGEND_ROW);

    let mut svg = String::new();
    let draw = |area: DrawingArea<SVGBackend, Shift>| -> Drawn {
        area.fill(&WHITE)?;
        let (plot, below) = area.split_vertically(PLOT_HEIGHT);
        draw_plot(&plot, &label(title), scales, &series, shows)?;
        for (index, (series, (left, top))) in series.iter().zip(legend).enumerate() {
            let (style, middle) = (colour(index).stroke_width(2), top + 7);
            let ends = [(left, middle), (left + 18, middle)];
            match series.stroke {
                Stroke::Solid => below.draw(&PathElement::new(ends, style))?,
                Stroke::Dashed => {
                    below.draw(&plotters::element::DashedPathElement::new(ends, 7, 4, style))?
                }
                Stroke::Dots => below.draw(&Circle::new((left + 9, middle), 4, style.filled()))?,
            }
            below.draw_text(&series.name, &text_style(15), (left + 24, top + 2))?;
        }
        Ok(area.present()?)
    };
    let area = SVGBackend::with_string(&mut svg, (WIDTH, height as u32)).into_drawing_area();
    if let Err(error) = draw(area) {
        tracing::error!("the chart {title:?} is not whole: {error}");
    }
    svg
}

fn draw_plot(
    area: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    (x, y): (Scale, Scale),
    series: &[&Series],
    shows: impl Fn(&(f64, f64)) -> bool,
) -> Drawn {
    let (x_label, y_label) = (label(&x.axis.label), label(&y.axis.label));
    let marks = x.axis.marks.clone();
    let mut chart = ChartBuilder::on(area)
        .caption(title, text_style(20))
        .margin(10)
        .margin_right(28)
        .x_label_area_size(42)
        .y_label_area_size(LEFT - 10)
        .build_cartesian_2d(x, y)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(GRID)
        .axis_style(INK.mix(0.5))
        .label_style(text_style(14))
        .axis_desc_style(text_style(15))
        .x_desc(x_label)
        .y_desc(y_label)
        .draw()?;
    let (across, up, mut named_at) = (chart.x_range(), chart.y_range(), i32::MIN / 2);
    for (at, name) in marks.iter().filter(|mark| across.contains(&mark.0)) {
        let (left, bottom) = chart.backend_coord(&(*at, up.start));
        // The name of a step that is too brief for it would cover the next one's.
        if left - named_at >= MARK_WIDTH {
            named_at = left;
            chart
                .draw_series([PathElement::new([(*at, up.start), (*at, up.end)], INK.mix(0.35))])?;
            let style = text_style(13).transform(FontTransform::Rotate270);
            area.draw_text(&label(name), &style, (left + 2, bottom - 4))?;
        }
    }
    if series.is_empty() {
        area.draw_text("nothing to show", &text_style(16), (WIDTH as i32 / 2 - 20, 150))?;
    }
    let mut labelled = Vec::new();
    for (index, series) in series.iter().enumerate() {
        let style = colour(index).stroke_width(2);
        for (at, text) in series.points.iter().zip(&series.labels).filter(|(at, _)| shows(at)) {
            let (left, top) = chart.backend_coord(at);
            let is_apart = |&(x, y): &(i32, i32)| {
                (left - x).abs() > 3 * CHARACTER_WIDTH || (top - y).abs() > MARK_WIDTH
            };
            if labelled.iter().all(is_apart) {
                labelled.push((left, top));
                area.draw_text(text, &text_style(14).color(&colour(index)), (left + 6, top - 14))?;
            }
        }
        for run in series.points.split(|point| !shows(point)).filter(|run| !run.is_empty()) {
            let points = || run.iter().copied();
            let radius = match series.stroke {
                Stroke::Solid => {
                    chart.draw_series(LineSeries::new(points(), style))?;
                    (series.points.len() <= MOST_MARKERS || run.len() == 1).then_some(2)
                }
                Stroke::Dashed => {
                    chart.draw_series(DashedLineSeries::new(points(), 7, 4, style))?;
                    (run.len() == 1).then_some(2)
                }
                Stroke::Dots => Some(4),
            };
            if let Some(radius) = radius {
                chart.draw_series(points().map(|at| Circle::new(at, radius, style.filled())))?;
            }
        }
    }
    Ok(())
}

/// Where each name goes, in rows under the plot, where it hides no data.
fn legend_places(series: &[&Series]) -> Vec<(i32, i32)> {
    let (mut left, mut top) = (LEFT, 0);
    let place = |series: &&Series| {
        let width = 36 + CHARACTER_WIDTH * series.name.chars().count() as i32;
        if left > LEFT && left + width > WIDTH as i32 {
            (left, top) = (LEFT, top + LEGEND_ROW);
        }
        left += width;
        (left - width, top)
    };
    series.iter().map(place).collect()
}

fn colour(index: usize) -> RGBColor {
    COLOURS[index % COLOURS.len()]
}

fn text_style(size: u32) -> TextStyle<'static> {
    (FONT, size).into_font().color(&INK)
}

/// The backend escapes markup, but leaves characters that XML forbids.
fn label(text: &str) -> String {
    let is_forbidden = |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}');
    let mut characters = text.chars().map(|c| if is_forbidden(c) { '\u{fffd}' } else { c });
    let mut label: String = characters.by_ref().take(LONGEST_NAME).collect();
    label.extend(characters.next().map(|_| '…'));
    label
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text() {
        let hostile = "<script>&\u{1b}";
        let series = [Series::new(hostile, [(1.0, 2.0)])];
        let svg = line_chart(hostile, &Axis::new(hostile), &Axis::new(hostile), &series);
        assert_eq!(svg.matches("&lt;script&gt;&amp;\u{fffd}").count(), 4);
        assert!(svg.starts_with("<svg") && svg.trim_end().ends_with("</svg>"));
    }

    #[test]
    fn what_cannot_be_shown_is_a_gap() {
        let points = [(1.0, 1.0), (2.0, 2.0), (3.0, 0.0), (4.0, f64::NAN), (5.0, 3.0), (6.0, 4.0)];
        let series = [Series::new("some", points), Series::new("none", [(1.0, f64::INFINITY)])];
        let svg = line_chart("", &Axis::new("x"), &Axis::new("y").log(), &series);
        let in_first_colour = |line: &&str| line.contains("<polyline") && line.contains("#0072B2");
        assert_eq!(svg.lines().filter(in_first_colour).count(), 3, "two runs and the legend");
        assert!(!svg.contains("\nnone\n"));
    }

    #[test]
    fn an_empty_chart_says_so() {
        assert!(line_chart("", &Axis::new("x").log(), &Axis::new("y"), &[]).contains("nothing"));
    }
}
