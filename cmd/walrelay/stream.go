package main

import (
	"bufio"
	"encoding/json"
	"io"
	"iter"
	"sync"
	"time"
)

// flushDelay is the longest that printed text stays in the buffer.
const flushDelay = 20 * time.Millisecond

// printer buffers the output of a command that streams. Text that comes fast is written in batches, and none waits for
// longer than flushDelay.
type printer struct {
	mu  sync.Mutex
	out *bufio.Writer
	// timer is set while a flush is due.
	timer *time.Timer
}

func newPrinter(out io.Writer) *printer { return &printer{out: bufio.NewWriterSize(out, 64<<10)} }

func (p *printer) print(text string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.timer == nil {
		// bufio.Writer keeps an error, so the next print or flush returns it.
		p.timer = time.AfterFunc(flushDelay, func() { _ = p.flush() })
	}
	_, err := p.out.WriteString(text)
	return err
}

func (p *printer) flush() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.timer != nil {
		p.timer.Stop()
		p.timer = nil
	}
	return p.out.Flush()
}

// form says how a stream of items is printed. Nothing is printed until the first item or the stream's end arrives.
// After an error the tail is left out, so that partial output cannot pass for the whole.
type form[T any] struct {
	head string
	item func(T) (string, error)
	// tail returns the text that follows the last item. If there are no items, it is all that is printed.
	tail func(items int) string
}

func (f form[T]) print(out io.Writer, items iter.Seq2[T, error]) (err error) {
	p, n := newPrinter(out), 0
	defer func() {
		if flushErr := p.flush(); err == nil {
			err = flushErr
		}
	}()
	for item, err := range items {
		if err != nil {
			return err
		}
		text, err := f.item(item)
		n++
		if n == 1 {
			text = f.head + text
		}
		if err != nil {
			return err
		}
		if err := p.print(text); err != nil {
			return err
		}
	}
	return p.print(f.tail(n))
}

// jsonArray returns the form that prints one JSON array, with each item on a line of its own.
func jsonArray[T any]() form[T] {
	separator := ""
	return form[T]{
		head: "[\n",
		item: func(item T) (string, error) {
			text, err := json.Marshal(item)
			line := separator + string(text)
			separator = ",\n"
			return line, err
		},
		tail: func(items int) string {
			if items == 0 {
				return "[]\n"
			}
			return "\n]\n"
		},
	}
}

// ifNone returns a tail that prints text only if the stream had no items.
func ifNone(text string) func(int) string {
	return func(items int) string {
		if items == 0 {
			return text
		}
		return ""
	}
}
