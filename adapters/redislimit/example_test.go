package redislimit_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/adapters/redislimit"
	"github.com/sluice/sluice/tokenbucket"
)

// client stands for redislimit.GoRedis(rdb). The examples run without a server,
// so their output is that of an outage.
func client(context.Context, ...any) (any, error) { return nil, errors.New("connection refused") }

func ExampleBucket() {
	// In a real program, client is redislimit.GoRedis(rdb). Here the server is down.
	quota, err := redislimit.NewBucket(client, "crm", tokenbucket.Per(600, time.Minute), 10)
	if err != nil {
		log.Fatal(err)
	}
	if err := quota.WaitN(context.Background(), 1); err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println("calling the API")
	// Output: redislimit: unavailable: connection refused
}

func ExampleWithFallback() {
	// Forty processes share 200 a second. Here the server is down.
	share := tokenbucket.New(200/40, 2)
	quota, err := redislimit.NewBucket(client, "crm", 200, 80, redislimit.WithFallback(share))
	if err != nil {
		log.Fatal(err)
	}
	d, err := quota.TryTake(context.Background(), 1)
	fmt.Println(d.OK, d.Remaining, err)
	// Output: true 1 <nil>
}

func ExampleKeyed() {
	// In a real program, client is redislimit.GoRedis(rdb). Here the server is down.
	logins, err := redislimit.NewKeyed(client, "login", tokenbucket.Per(5, time.Minute), 5)
	if err != nil {
		log.Fatal(err)
	}
	switch d, err := logins.TryTake(context.Background(), "ann", 1); {
	case err != nil:
		fmt.Println("cannot tell:", err)
	case !d.OK:
		fmt.Println("try again in", d.RetryAfter)
	default:
		fmt.Println(d.Remaining, "tries left")
	}
	// Output: cannot tell: redislimit: unavailable: connection refused
}

func ExampleSemaphore() {
	// In a real program, client is redislimit.GoRedis(rdb). Here the server is down.
	exports, err := redislimit.NewSemaphore(client, "exports", 4)
	if err != nil {
		log.Fatal(err)
	}
	err = exports.Do(context.Background(), 1, func(ctx context.Context) error {
		fmt.Println("exporting")
		return ctx.Err() // the work must watch ctx, which ends if the lease does
	})
	switch {
	case errors.Is(err, redislimit.ErrLeaseLost):
		fmt.Println("cut short")
	case errors.Is(err, sluice.ErrUnavailable):
		fmt.Println("not started")
	}
	// Output: not started
}
