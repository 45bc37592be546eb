package main

import (
	"bufio"
	"encoding/json"
	"io"
	"iter"
	"sync"
	"time"
)

// flushDelay is the longest that printed text waits for more.
const flushDelay = 20 * time.Millisecond

// printer is the output of a command that streams. It gathers what comes fast, and keeps nothing waiting for long.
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
		p.timer = time.AfterFunc(flushDelay, func() { _ = p.flush() }) // The writer keeps its error.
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

// form is how a stream of items is printed. Nothing is printed before the first item or
// the end, and after an error the end is left out, so that a part cannot pass for the whole.
type form[T any] struct {
	head string
	item func(T) (string, error)
	// tail follows the last item. If there are none, head is left out too.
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
		if n++; n == 1 {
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

// jsonArray prints one array, an item to a line.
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

// ifNone returns a tail that only a stream without items gets.
func ifNone(text string) func(int) string {
	return func(items int) string {
		if items == 0 {
			return text
		}
		return ""
	}
}
