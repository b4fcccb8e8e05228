// Package bench times sluice beside x/sync, x/time and plain channels. The other
// peers are in the module below it, bench/peers.
package bench
