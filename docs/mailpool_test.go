package docs_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/smtp"
	"net/textproto"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice/sluice/pool"
)

func newMailPool(host string, dial func(context.Context) (net.Conn, error)) (*pool.Pool[*smtp.Client], error) {
	return pool.New(pool.Hooks[*smtp.Client]{
		New: func(ctx context.Context) (*smtp.Client, error) {
			conn, err := dial(ctx)
			if err != nil {
				return nil, err
			}
			defer hangUpWith(ctx, conn)()
			return smtp.NewClient(conn, host)
		},
		Check: func(ctx context.Context, c *smtp.Client) error {
			defer hangUpWith(ctx, c)()
			return c.Noop()
		},
		Reset: func(ctx context.Context, c *smtp.Client) error {
			defer hangUpWith(ctx, c)()
			return c.Reset()
		},
	}, pool.Config{MaxSize: 4, MaxUses: 100, CheckAfter: time.Second, MaxIdleTime: time.Minute})
}

// hangUpWith closes c if ctx ends before stop is called.
func hangUpWith(ctx context.Context, c io.Closer) (stop func() bool) {
	return context.AfterFunc(ctx, func() { c.Close() })
}

func sendMail(ctx context.Context, mail *pool.Pool[*smtp.Client], to, text string) error {
	return mail.Do(ctx, func(ctx context.Context, c *smtp.Client) error {
		defer hangUpWith(ctx, c)()
		if err := c.Mail("shop@example.com"); err != nil {
			return err
		}
		if err := c.Rcpt(to); err != nil {
			return err
		}
		w, err := c.Data()
		if err != nil {
			return err
		}
		if _, err := io.WriteString(w, text); err != nil {
			return err
		}
		return w.Close()
	})
}

// dialMailServer connects to a server in memory, which hangs on a NOOP that comes
// after ten seconds of silence.
func dialMailServer(context.Context) (net.Conn, error) {
	client, server := net.Pipe()
	go func() {
		c := textproto.NewConn(server)
		defer c.Close()
		for reply := "220 ready"; c.PrintfLine("%s", reply) == nil; {
			answered := time.Now()
			command, err := c.ReadLine()
			reply = "250 ok"
			switch {
			case err != nil || command == "NOOP" && time.Since(answered) > 10*time.Second:
				_, _ = io.Copy(io.Discard, server)
			case strings.HasPrefix(command, "RCPT TO:<nobody@"):
				reply = "550 no such user"
			case command == "DATA":
				_ = c.PrintfLine("354 go on")
				_, _ = c.ReadDotBytes()
			}
		}
	}()
	return client, nil
}

func Example_mailPool() {
	ctx := context.Background()
	mail, err := newMailPool("mail.example.com", dialMailServer)
	if err != nil {
		fmt.Println(err)
		return
	}
	defer mail.Close(ctx)
	for _, to := range []string{"orders@example.com", "nobody@example.com", "billing@example.com"} {
		fmt.Println(to, "sent:", sendMail(ctx, mail, to, "Subject: Shipped\n\nIt is on its way.") == nil)
	}
	fmt.Println("sessions opened:", mail.Stats().Created)
	// Output:
	// orders@example.com sent: true
	// nobody@example.com sent: false
	// billing@example.com sent: true
	// sessions opened: 1
}

func TestMailPoolReplacesASessionThatHangs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		mail, err := newMailPool("mail.example.com", dialMailServer)
		if err != nil {
			t.Fatal(err)
		}
		defer mail.Close(t.Context())
		for range 2 {
			if err := sendMail(t.Context(), mail, "orders@example.com", "hello"); err != nil {
				t.Fatal(err)
			}
			time.Sleep(30 * time.Second)
		}
		if s := mail.Stats(); s.Created != 2 || s.Closed != 1 {
			t.Errorf("%d sessions opened and %d closed, want 2 and 1", s.Created, s.Closed)
		}
	})
}
