package docs_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/dispatcher"
	"github.com/sluice/sluice/tokenbucket"
)

type page struct{ host, path string }

type crawler struct {
	rates *tokenbucket.Keyed[string]
	fetch func(context.Context, page) (links []page, err error)
	skip  func(*dispatcher.ItemError) error
}

func (c *crawler) crawl(ctx context.Context, start page, depth int) error {
	seen := map[page]bool{start: true}
	level := map[string][]page{start.host: {start}}
	for ; depth >= 0 && len(level) > 0; depth-- {
		hosts := dispatcher.Map(dispatcher.FromSeq(maps.Values(level)), 50, c.crawlHost,
			dispatcher.WithUnordered())
		level = map[string][]page{}
		for links, err := range hosts.All(ctx) {
			if err != nil {
				return err
			}
			for _, p := range links {
				if !seen[p] {
					seen[p] = true
					level[p.host] = append(level[p.host], p)
				}
			}
		}
	}
	return nil
}

func (c *crawler) crawlHost(ctx context.Context, pages []page) ([]page, error) {
	links, err := dispatcher.Collect(ctx, dispatcher.Map(dispatcher.FromSlice(pages), 2, c.visit,
		dispatcher.WithRetry(dispatcher.RetryPolicy{}), dispatcher.WithOnError(c.skip)))
	return slices.Concat(links...), err
}

func (c *crawler) visit(ctx context.Context, p page) ([]page, error) {
	if err := c.rates.Wait(ctx, p.host); err != nil {
		return nil, err
	}
	links, err := c.fetch(ctx, p)
	if delay, ok := sluice.RetryAfter(err); ok {
		c.rates.PauseFor(p.host, delay)
	}
	return links, err
}

func Example_crawler() {
	web := map[page][]page{
		{"a.example", "/"}:     {{"a.example", "/news"}, {"b.example", "/"}},
		{"a.example", "/news"}: {{"a.example", "/"}, {"b.example", "/gone"}},
		{"b.example", "/"}:     {{"a.example", "/news"}},
	}
	c := crawler{
		rates: tokenbucket.NewKeyed[string](100, 1),
		fetch: func(_ context.Context, p page) ([]page, error) {
			links, ok := web[p]
			if !ok {
				return nil, errors.New("not found")
			}
			fmt.Println("fetched", p.host+p.path)
			return links, nil
		},
		skip: func(e *dispatcher.ItemError) error {
			fmt.Println("skipped", e.Item, e.Err)
			return nil
		},
	}
	if err := c.crawl(context.Background(), page{"a.example", "/"}, 5); err != nil {
		fmt.Println(err)
	}
	// Unordered output:
	// fetched a.example/
	// fetched a.example/news
	// fetched b.example/
	// skipped {b.example /gone} not found
}

func TestCrawlerHoldsEachHostToItsOwnLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var links []page
		for _, host := range []string{"slow", "quick", "busy"} {
			for i := range 200 {
				links = append(links, page{host, strconv.Itoa(i)})
			}
		}
		var mu sync.Mutex
		lastStart := map[string]time.Duration{}
		start := time.Now()
		fetch := func(_ context.Context, p page) ([]page, error) {
			mu.Lock()
			_, met := lastStart[p.host]
			lastStart[p.host] = time.Since(start)
			mu.Unlock()
			switch {
			case p.host == "slow":
				time.Sleep(time.Minute)
			case p.host == "busy" && !met:
				return nil, sluice.WithRetryAfter(errors.New("429"), time.Hour)
			}
			return links, nil
		}
		c := crawler{rates: tokenbucket.NewKeyed[string](1, 1), fetch: fetch}
		if err := c.crawl(t.Context(), page{"index", "/"}, 1); err != nil {
			t.Fatal(err)
		}
		want := map[string]time.Duration{
			"index": 0,
			"slow":  99*time.Minute + time.Second, // two at a time
			"quick": 199 * time.Second,            // one a second
			"busy":  time.Hour + 200*time.Second,  // the same, after its pause
		}
		if !maps.Equal(lastStart, want) {
			t.Errorf("the last fetches began at %v, want %v", lastStart, want)
		}
	})
}
