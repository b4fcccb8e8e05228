// Report turns the results of bench/run into the tables and plots of
// docs/performance.md, and prints the tables.
//
//	report DOCS RESULTS...
package main

import (
	"fmt"
	"log"
	"os"
	"path/filepath"
	"strings"
)

// marker divides the page: what follows it is replaced.
const marker = "<!-- make bench writes the rest of this page. -->\n"

func main() {
	log.SetFlags(0)
	log.SetPrefix("report: ")
	if len(os.Args) < 3 {
		log.Fatal("usage: report DOCS RESULTS...")
	}
	if err := run(os.Args[1], os.Args[2:]); err != nil {
		log.Fatal(err)
	}
}

func run(docs string, files []string) error {
	r, err := read(files)
	if err != nil {
		return err
	}
	tables := r.tables()
	fmt.Print(tables)

	// A run of a few families must not wipe the others off the page.
	if missing := r.missing(); missing != "" {
		log.Printf("%s is left as it is, since there are no results for %s", docs, missing)
		return nil
	}
	path := filepath.Join(docs, "performance.md")
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	prose, _, _ := strings.Cut(string(page), marker)
	if err := os.WriteFile(path, []byte(prose+marker+tables), 0o644); err != nil {
		return err
	}
	return r.plots(filepath.Join(docs, "plots"))
}
