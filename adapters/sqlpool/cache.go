package sqlpool

import (
	"database/sql/driver"
	"errors"
)

// A prepared is a driver's statement. It is open for as long as a stmt holds it
// or a cache lists it, and whichever lets go last closes it.
type prepared struct {
	driver.Stmt
	query  string
	effect effect

	cache    *stmtCache // nil if none lists it
	idle     bool       // no stmt holds it
	lastUsed uint64     // on the cache's clock
}

// release ends a stmt's hold.
func (p *prepared) release() error {
	p.idle = true
	if p.cache == nil {
		return p.Close()
	}
	return nil
}

func (p *prepared) uncache() {
	if p.cache != nil {
		delete(p.cache.byQuery, p.query)
		p.cache = nil
	}
}

// A stmtCache keeps a session's statements from one loan to the next, since
// database/sql takes each loan for a new connection and prepares them again.
type stmtCache struct {
	limit   int
	byQuery map[string]*prepared
	clock   uint64
}

// take returns the statement for query, if there is one that nobody holds.
func (c *stmtCache) take(query string) *prepared {
	p := c.byQuery[query]
	if p == nil || !p.idle {
		return nil
	}
	c.clock++
	p.idle, p.lastUsed = false, c.clock
	return p
}

// add lists p, which its caller holds, unless its query is listed already.
func (c *stmtCache) add(p *prepared) (err error) {
	if c.limit == 0 || c.byQuery[p.query] != nil {
		return nil
	}
	if len(c.byQuery) >= c.limit {
		// A search costs little beside the round trip that made p.
		var oldest *prepared
		for _, q := range c.byQuery {
			if oldest == nil || q.lastUsed < oldest.lastUsed {
				oldest = q
			}
		}
		if !oldest.idle {
			return nil
		}
		err = c.drop(oldest.query)
	}
	if c.byQuery == nil {
		c.byQuery = map[string]*prepared{}
	}
	c.clock++
	p.cache, p.lastUsed = c, c.clock
	c.byQuery[p.query] = p
	return err
}

func (c *stmtCache) drop(query string) error {
	p := c.byQuery[query]
	if p == nil {
		return nil
	}
	p.uncache()
	if p.idle {
		return p.Close()
	}
	return nil
}

func (c *stmtCache) clear() (err error) {
	for query := range c.byQuery {
		err = errors.Join(err, c.drop(query))
	}
	return err
}
