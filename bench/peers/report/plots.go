package main

import (
	"bytes"
	"errors"
	"fmt"
	"image/color"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"
)

const margin = 10

var (
	blue   = color.RGBA{0, 114, 178, 255}
	orange = color.RGBA{213, 94, 0, 255}
	grey   = color.RGBA{120, 120, 120, 255}
)

func (r *results) plots(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	save := func(name string, height vg.Length, fill func(*plot.Plot) error) error {
		p := plot.New()
		for _, style := range []*draw.TextStyle{
			&p.Title.TextStyle, &p.Legend.TextStyle,
			&p.X.Label.TextStyle, &p.X.Tick.Label, &p.Y.Label.TextStyle, &p.Y.Tick.Label,
		} {
			style.Font.Variant = "Sans"
		}
		p.Title.Padding, p.Legend.Padding = 8, 3
		if err := fill(p); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		svg := vgsvg.New(8*vg.Inch, height)
		page := draw.New(svg)
		page.SetColor(color.White) // or the margins would show a dark theme through
		page.Fill(page.Path())
		p.Draw(draw.Crop(page, margin, -margin, margin, -margin))
		var b bytes.Buffer
		if _, err := svg.WriteTo(&b); err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(dir, name), b.Bytes(), 0o644)
	}
	return errors.Join(
		save("useful-work.svg", 3.5*vg.Inch, r.plotUsefulWork),
		save("ratios.svg", 6*vg.Inch, r.plotRatios),
		save("pool-wait.svg", 3.5*vg.Inch, r.plotPoolWait))
}

// addLines draws one line for each impl of a work.
func (r *results) addLines(p *plot.Plot, work string, points func(impl string) plotter.XYs) error {
	p.Add(plotter.NewGrid())
	shapes := []draw.GlyphDrawer{draw.CircleGlyph{}, draw.SquareGlyph{}, draw.TriangleGlyph{}}
	for i, impl := range r.impls[work] {
		line, dots, err := plotter.NewLinePoints(points(impl))
		if err != nil {
			return err
		}
		line.Color, line.Width = []color.Color{blue, orange, grey}[i%3], 1.5
		if i == 1 { // so that a line beneath it shows
			line.Dashes = []vg.Length{5, 5}
		}
		dots.Color, dots.Shape, dots.Radius = line.Color, shapes[i%3], 3
		p.Add(line, dots)
		p.Legend.Add(impl, line, dots)
	}
	return nil
}

func logAxis(a *plot.Axis, marks ...float64) {
	var ticks plot.ConstantTicks
	for _, m := range marks {
		ticks = append(ticks, plot.Tick{Value: m, Label: number(m) + "x"})
	}
	a.Scale, a.Tick.Marker = plot.LogScale{}, ticks
}

func (r *results) plotUsefulWork(p *plot.Plot) error {
	const prefix = "UsefulWork/load="
	p.Title.Text = "A semaphore whose callers time out"
	p.X.Label.Text, p.Y.Label.Text = "offered load, as a multiple of capacity", "useful work, % of capacity"
	logAxis(&p.X, 0.5, 1, 2, 3, 5, 10)
	p.Y.Min, p.Y.Max, p.Legend.YOffs = 0, 105, vg.Inch/2
	works := r.withPrefix(prefix)
	return r.addLines(p, works[0], func(impl string) (points plotter.XYs) {
		for _, work := range works {
			load, _ := strconv.ParseFloat(strings.TrimPrefix(work, prefix), 64)
			useful, _ := r.median(key{work, impl, usualCPUs, "%capacity"})
			points = append(points, plotter.XY{X: load, Y: useful})
		}
		return points
	})
}

func (r *results) plotPoolWait(p *plot.Plot) error {
	const work = "PoolWait/size=8/goroutines=128"
	percentiles := []string{"p50", "p90", "p99", "p99.9"}
	p.Title.Text = "128 goroutines share 8 resources, and hold one for 1 ms"
	p.Y.Label.Text, p.Y.Min = "wait, ms", 0
	p.Legend.Top, p.Legend.Left, p.Legend.XOffs = true, true, 30
	p.Legend.YOffs = -30
	p.NominalX(percentiles...)
	return r.addLines(p, work, func(impl string) (points plotter.XYs) {
		for i, percentile := range percentiles {
			wait, _ := r.median(key{work, impl, usualCPUs, percentile + "-sec"})
			points = append(points, plotter.XY{X: float64(i), Y: wait * 1e3})
		}
		return points
	})
}

// headlines are the main call of each package, alone and contended.
var headlines = []struct{ label, work, impl string }{
	{"semaphore Acquire, 1 goroutine", "SemaphoreAcquire/goroutines=1", "sluice"},
	{"semaphore Acquire, 64 goroutines", "SemaphoreAcquire/goroutines=64", "sluice"},
	{"semaphore, 64 goroutines on 4 permits", "SemaphoreQueue/goroutines=64/limit=4", "sluice"},
	{"Allow admits, 1 goroutine", "BucketAllow/admits=true/goroutines=1", "sluice"},
	{"Allow admits, 64 goroutines", "BucketAllow/admits=true/goroutines=64", "sluice"},
	{"Allow refuses, 1 goroutine", "BucketAllow/admits=false/goroutines=1", "sluice"},
	{"Allow refuses, 64 goroutines", "BucketAllow/admits=false/goroutines=64", "sluice"},
	{"Keyed.Allow, 1,000 keys", "KeyedAllow/keys=1000/goroutines=1", "sluice"},
	{"Keyed.Allow, 1,000,000 keys", "KeyedAllow/keys=1000000/goroutines=1", "sluice"},
	{"ForEach over a slice, limit 16", "ForEach/limit=16", "sluice"},
	{"ForEach over an iterator, limit 16", "ForEach/limit=16", "sluiceseq"},
	{"ordered Map over a slice, limit 16", "Map/limit=16", "sluice"},
	{"ordered Map over an iterator, limit 16", "Map/limit=16", "sluiceseq"},
	{"pool loan, 1 goroutine", "PoolLoan/size=8/goroutines=1/check=skipped", "sluice"},
	{"pool loan, 2 goroutines", "PoolLoan/size=8/goroutines=2/check=skipped", "sluice"},
	{"pool, 64 goroutines on 4 resources", "PoolQueue/size=4/goroutines=64/check=skipped", "sluice"},
	{"Redis decision, 1 goroutine", "RedisDecide/admit=true/keys=1/goroutines=1", "sluice"},
	{"Redis decision, 64 goroutines", "RedisDecide/admit=true/keys=1/goroutines=64", "sluice"},
}

func (r *results) plotRatios(p *plot.Plot) error {
	p.Title.Text = "Speed, as a multiple of the fastest peer's"
	logAxis(&p.X, 0.25, 0.5, 1, 2, 4, 8, 16)
	grid := plotter.NewGrid()
	grid.Horizontal.Color = nil
	p.Add(grid)
	var labels []string
	for _, h := range slices.Backward(headlines) {
		peer, ratio := r.lead(h.work, h.impl, usualCPUs)
		if peer == "" {
			return fmt.Errorf("no peer for %s", h.work)
		}
		y := float64(len(labels))
		bar, err := plotter.NewLine(plotter.XYs{{X: 1, Y: y}, {X: ratio, Y: y}})
		if err != nil {
			return err
		}
		bar.Color, bar.Width = blue, 12
		if ratio < 1 {
			bar.Color = orange
		}
		p.Add(bar)
		labels = append(labels, h.label+" ("+peer+")")
	}
	p.NominalY(labels...)
	p.X.Min, p.X.Max = math.Min(p.X.Min, 0.25)/1.1, p.X.Max*1.2
	p.Y.Min, p.Y.Max = -0.7, float64(len(labels))-0.3
	return nil
}
