package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"golang.org/x/time/rate"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/adapters/redislimit"
	"github.com/sluice/sluice/semaphore"
	"github.com/sluice/sluice/tokenbucket"
)

// limits protect the API. The pipeline does not know whose they are: this
// process's alone, or shared with other copies.
type limits struct {
	gate  sluice.Gate  // how many calls at once
	pacer sluice.Pacer // how many a second; a Retry-After pauses it
	close func() error
}

func newLimits(ctx context.Context, cfg config) (limits, error) {
	if cfg.redis != nil {
		return sharedLimits(ctx, cfg)
	}
	// There is a bucket even without -rate, for a Retry-After to pause. Its burst
	// of 1 spaces the calls evenly.
	return limits{
		gate:  semaphore.NewWeighted(int64(cfg.limit)),
		pacer: tokenbucket.New(cmp.Or(rate.Limit(cfg.rate), rate.Inf), 1),
		close: func() error { return nil },
	}, nil
}

// unpaced stands for rate.Inf, which a bucket in Redis cannot have.
const unpaced = 1_000_000

// sharedLimits are those of every copy that uses the same Redis database.
func sharedLimits(ctx context.Context, cfg config) (limits, error) {
	options, err := redis.ParseURL(cfg.redis.String())
	if err != nil { // its text may quote a password
		return limits{}, errors.New("-redis has a bad database number or option")
	}
	logging.Disable() // what go-redis logs also comes back as an error
	rdb := redis.NewClient(options)

	r, burst := rate.Limit(cfg.rate), 1
	if r == 0 {
		r, burst = unpaced, unpaced
	}
	gate, gateErr := redislimit.NewSemaphore(redislimit.GoRedis(rdb), "batchsync", int64(cfg.limit))
	pacer, pacerErr := redislimit.NewBucket(redislimit.GoRedis(rdb), "batchsync", r, burst)
	if err := cmp.Or(gateErr, pacerErr, rdb.Ping(ctx).Err()); err != nil {
		rdb.Close()
		return limits{}, fmt.Errorf("cannot use Redis: %w", err)
	}
	return limits{gate, pacer, rdb.Close}, nil
}
