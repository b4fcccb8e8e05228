// Package peers times the libraries that the root module may not require, under
// the same benchmark names as package bench.
package peers
