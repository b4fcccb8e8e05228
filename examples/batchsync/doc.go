// Batchsync posts every pending row of a users table to an HTTP API, and records
// each as synced or failed. With no flags it brings its own table and API:
//
//	go -C examples run ./batchsync
//
// Without -api the stand-in answers, and its results are saved like any others,
// so try that only on a table you can spare. Under go -C, a relative -db is
// found from the examples directory.
//
// Start reading at pipeline.go. To make the program your own, change the queries
// in table.go and the request in api.go, and drop demo.go.
//
// # The table
//
// The table is users, with an integer primary key id and the text columns email,
// payload and status. It is in an SQLite file (-db) or on a PostgreSQL, MySQL or
// MariaDB server (-dsn). Only rows whose status is "pending" are sent. They are
// read a page at a time, so memory does not grow with the table. A row that is
// edited while the job runs may be sent, and marked synced, as it was before.
//
// # The API
//
// A row is one POST of {"id", "email", "payload"} to -api, with null for NULL.
// Its Idempotency-Key header is a hash of that body, and so the same in every
// attempt and every run. A user and password in the URL become basic auth.
//
//	2xx                     the row is synced
//	429, 5xx, no answer     it is retried with backoff; a Retry-After holds every call
//	401, 403, a redirect    the job ends, and the rows not yet done stay pending
//	any other 4xx           the row is failed, and the job goes on
//
// A row whose text is not UTF-8 is failed without being sent.
//
// A row that fails six times running stays pending, and is tried again after all
// the others. The job gives up when every call has failed for -patience: the API
// is down, or only such rows are left. An unbroken run of them that takes that
// long to get through looks like an outage too; raise -patience to pass it.
//
// # Stopping
//
// The first Ctrl-C or SIGTERM drains: no new call starts, those under way are
// finished and saved, and the next run sends only the rest. The second aborts.
// After an abort or a kill -9 no row is lost, and the next run repeats the calls
// that were not yet saved: about half a second's worth, and never more than 800
// plus twice -limit.
//
// The exit status is 0 if the job ran to its end, even with failed rows, 1 for an
// error, 2 for a bad flag, and 130 if it was interrupted.
//
// # Several copies
//
// Copies that are given the same Redis database share one -limit, one -rate and
// every Retry-After. Each needs rows of its own: its own database, or its own
// -shard of one table.
//
//	batchsync -dsn "$DSN" -api "$URL" -rate 100 -redis localhost:6379 -shard 1/2
//	batchsync -dsn "$DSN" -api "$URL" -rate 100 -redis localhost:6379 -shard 2/2
//
// # Measuring
//
// The benchmarks run the program, and report its time over the ideal of rows x
// latency / limit, and its peak memory at 50,000 and at 500,000 rows:
//
//	go -C examples test ./batchsync -run '^$' -bench . -benchtime 1x
package main
