package config

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

const (
	ruleTable = "slot"
	holdTable = "slot.hold"
	// maxHolds is the most hold rules in one [[slot]] table. It bounds the work for each transaction.
	maxHolds = 100
)

// SlotRule is a [[slot]] table: the quota of the slots that it names, and the policy of the logical ones.
type SlotRule struct {
	// Name may have the wildcards of path.Match.
	Name string
	feedback.Policy
	Quota feedback.Quota
	// Parallel is with how many workers the slot's subscriber may apply a backlog, or zero if the rule does not say.
	Parallel int
	// Subscriber is the connection string of the slot's subscriber. It may have a password.
	Subscriber string
	// ResyncOnBreak is on_break = "resync". It deletes the subscriber's rows that the primary lacks.
	ResyncOnBreak bool
}

// Policies returns the name and the policy of each rule.
func (c *Config) Policies() (rules []feedback.Rule) {
	for _, rule := range c.Slots {
		rules = append(rules, feedback.Rule{Name: rule.Name, Policy: rule.Policy})
	}
	return rules
}

// QuotaFor returns the quota of the first rule that matches a slot. What that leaves open comes from [spool].
func (c *Config) QuotaFor(slot protocol.SlotName) feedback.Quota {
	quota := c.RuleFor(slot).Quota
	quota.WhenFull = cmp.Or(quota.WhenFull, c.Spool.WhenFull)
	return quota
}

// AnyResyncs reports whether a rule has the relay resync its slots' subscribers by itself.
func (c *Config) AnyResyncs() bool {
	return slices.ContainsFunc(c.Slots, func(rule SlotRule) bool { return rule.ResyncOnBreak })
}

// RuleFor returns the first rule that matches a slot, or the zero rule if none does.
func (c *Config) RuleFor(slot protocol.SlotName) SlotRule {
	for _, rule := range c.Slots {
		if feedback.Names(rule.Name, slot) {
			return rule
		}
	}
	return SlotRule{}
}

// MinSlotSize is the lowest max_size of a slot. Sizes on disk are not known more exactly.
const MinSlotSize = 1 << 20

// ParseSlotSize reads a slot's max_size, of which zero is none.
func ParseSlotSize(text string) (uint64, error) {
	size, err := units.ParseSize(text)
	if err == nil && size != 0 && size < MinSlotSize {
		return 0, fmt.Errorf("%q is too small; a slot's max_size is at least 1MB, or 0 for none", text)
	}
	return size, err
}

// ParseWhenFull reads a value of when_full.
func ParseWhenFull(text string) (feedback.WhenFull, error) {
	return oneOf(feedback.WaitWhenFull, feedback.EvictWhenFull)(text)
}

// ParseParallel reads a slot's number of parallel workers.
func ParseParallel(text string) (int, error) {
	workers, err := strconv.Atoi(text)
	if err != nil || workers < 1 || workers > feedback.MaxWorkers {
		return 0, fmt.Errorf("invalid value %q; use a number of workers from 2 to %d, or 1 for serial apply",
			text, feedback.MaxWorkers)
	}
	return workers, nil
}

func isRuleKey(key string) bool { return key == ruleTable || strings.HasPrefix(key, ruleTable+".") }

// rulesReader collects [[slot]] tables.
type rulesReader struct {
	rules []SlotRule
	// where has, for each rule, its file:line and then that of each of its holds.
	where [][]string
}

// header begins a [[slot]] rule, or a [[slot.hold]] of the last rule. repeatable says that the header has double
// brackets.
func (r *rulesReader) header(table string, repeatable bool, where string) error {
	last := len(r.rules) - 1
	switch {
	case table != ruleTable && table != holdTable:
		return fmt.Errorf("%s: unknown table %q; write [[slot]], and in it name = \"...\"", where, table)
	case !repeatable:
		return fmt.Errorf("%s: there can be many %s tables; write [[%s]]", where, table, table)
	case table == ruleTable:
		r.rules, r.where = append(r.rules, SlotRule{}), append(r.where, []string{where})
	case last < 0:
		return fmt.Errorf("%s: a hold belongs to a rule; write [[slot]] and its name first", where)
	case len(r.rules[last].Hold) >= maxHolds:
		return fmt.Errorf("%s: a rule has at most %d holds", where, maxHolds)
	default:
		r.rules[last].Hold, r.where[last] = append(r.rules[last].Hold, feedback.Match{}), append(r.where[last], where)
	}
	return nil
}

var slotPattern = regexp.MustCompile(`^[a-z0-9_*?\[\]^-]+$`)

func (r *rulesReader) set(key, text string) (err error) {
	if len(r.rules) == 0 {
		return errors.New("it belongs below a line [[slot]]")
	}
	rule := &r.rules[len(r.rules)-1]
	table, leaf := splitKey(key)
	switch {
	case table == holdTable && len(rule.Hold) > 0:
		return setMatch(&rule.Hold[len(rule.Hold)-1], leaf, text)
	case table != ruleTable:
		return errors.New(`write holds as in hold = [{ op = "delete", min_rows = 1000 }]`)
	case leaf == "delay":
		rule.Delay, err = units.ParseDelay(text)
		return err
	case leaf == "max_size":
		rule.Quota.MaxSize, err = ParseSlotSize(text)
		return err
	case leaf == "when_full":
		rule.Quota.WhenFull, err = ParseWhenFull(text)
		return err
	case leaf == "parallel":
		rule.Parallel, err = ParseParallel(text)
		return err
	case leaf == "subscriber":
		rule.Subscriber = text
		return nil
	case leaf == "on_break":
		action, err := oneOf("wait", "resync")(text)
		rule.ResyncOnBreak = action == "resync"
		return err
	case leaf != "name":
		return unknownKey(leaf, "name", "delay", "hold", "max_size", "when_full", "parallel", "subscriber", "on_break")
	}
	rule.Name = text
	return checkPattern(text)
}

// checkPattern refuses a pattern that is malformed, or that has a character which no slot's name can have.
func checkPattern(text string) error {
	_, err := path.Match(text, "")
	strayDash := strings.Contains(text, "-") && !strings.Contains(text, "[")
	if err != nil || !slotPattern.MatchString(text) || strayDash {
		return fmt.Errorf("invalid name %q; "+
			"use a slot's lower-case letters, digits and underscores, with * for any of them", text)
	}
	return nil
}

func setMatch(m *feedback.Match, key, text string) (err error) {
	switch key {
	case "op":
		m.Op, err = oneOf(protocol.MatchOps()...)(text)
	case "table":
		m.Table, err = protocol.ParseQualifiedName(text)
	case "min_rows":
		m.MinRows, err = strconv.ParseUint(text, 10, 64)
		if err != nil || m.MinRows == 0 {
			return fmt.Errorf("invalid value %q; use a whole number from 1 up", text)
		}
	default:
		return unknownKey(key, "op", "table", "min_rows")
	}
	return err
}

func unknownKey(key string, known ...string) error {
	if near := nearest(key, known); near != "" {
		return fmt.Errorf("unknown key; did you mean %q?", near)
	}
	return fmt.Errorf("unknown key; use one of: %s", strings.Join(known, ", "))
}

// shadows reports whether the pattern earlier is sure to match every name that the pattern later does.
func shadows(earlier, later string) bool {
	matched, _ := path.Match(earlier, later)
	return earlier == later || matched && !strings.ContainsAny(earlier, "?[") && !strings.Contains(later, "[")
}

// check refuses a rule without a name, an empty hold, and a rule that an earlier rule shadows.
func (r *rulesReader) check() error {
	for i, rule := range r.rules {
		if rule.Name == "" {
			return fmt.Errorf(`%s: this [[slot]] has no name; write name = "*" for all slots`, r.where[i][0])
		}
		if rule.ResyncOnBreak && rule.Subscriber == "" {
			return fmt.Errorf(`%s: on_break = "resync" needs subscriber, with a connection string`, r.where[i][0])
		}
		if j := slices.Index(rule.Hold, feedback.Match{}); j >= 0 {
			return fmt.Errorf("%s: a hold is empty; give it an op, a table or min_rows", r.where[i][1+j])
		}
		for j, earlier := range r.rules[:i] {
			if shadows(earlier.Name, rule.Name) {
				return fmt.Errorf("%s: the rule for %q can never apply, since the first that matches does, "+
					"and that is %q at %s; merge them or swap them",
					r.where[i][0], rule.Name, earlier.Name, r.where[j][0])
			}
		}
	}
	return nil
}
