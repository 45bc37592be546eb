package config

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

func (c *Config) loadFile(path string) error {
	content, err := textfile.Read(path)
	if err != nil {
		return fmt.Errorf("read config file: %w", err)
	}
	// Unmarshal checks the syntax and finds repeated keys. It keeps no line numbers, so fileReader reads the values.
	if err := toml.Unmarshal(content, &struct{}{}); err != nil {
		return syntaxError(path, err)
	}
	f := &fileReader{config: c, path: path}
	f.parser.Reset(content)
	return f.read()
}

func syntaxError(path string, err error) error {
	message := strings.TrimPrefix(err.Error(), "toml: ")
	decodeErr, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return fmt.Errorf("%s: %s", path, message)
	}
	line, _ := decodeErr.Position()
	// The parser reports a no-break space or a curly quote by the first byte of its UTF-8 encoding.
	if strings.Contains(message, "U+00C2") || strings.Contains(message, "U+00E2") {
		return fmt.Errorf("%s:%d: unexpected character; use plain spaces and straight double quotes", path, line)
	}
	if strings.Contains(message, "already") {
		return fmt.Errorf("%s:%d: %s; keep only one", path, line, message)
	}
	return fmt.Errorf(`%s:%d: %s; write key = "value", with text, sizes and durations in straight double quotes`,
		path, line, message)
}

// fileReader walks a valid TOML document and applies each key.
type fileReader struct {
	config   *Config
	path     string
	parser   unstable.Parser
	rules    rulesReader
	standbys standbysReader
}

func (f *fileReader) read() error {
	table := ""
	for f.parser.NextExpression() {
		node := f.parser.Expression()
		if node.Kind == unstable.KeyValue {
			if err := f.keyValue(table, node); err != nil {
				return err
			}
			continue
		}
		var where string
		table, where = f.key("", node)
		if isRuleKey(table) || isStandbyKey(table) {
			header := f.rules.header
			if isStandbyKey(table) {
				header = f.standbys.header
			}
			if err := header(table, node.Kind == unstable.ArrayTable, where); err != nil {
				return err
			}
			continue
		}
		if tables := append(tableNames(), ruleTable, standbyTable); !slices.Contains(tables, table) {
			if near := nearest(table, tables); near != "" {
				if near == ruleTable || near == standbyTable {
					near = "[" + near + "]"
				}
				return fmt.Errorf("%s: unknown table %q; did you mean [%s]?", where, table, near)
			}
			return fmt.Errorf("%s: unknown table %q; use one of: %s", where, table, strings.Join(tables, ", "))
		}
		if node.Kind == unstable.ArrayTable {
			return fmt.Errorf("%s: there is only one %s table; write [%s]", where, table, table)
		}
	}
	if err := f.parser.Error(); err != nil {
		return err
	}
	f.config.Slots, f.config.Standbys = f.rules.rules, f.standbys.standbys
	if err := f.rules.check(); err != nil {
		return err
	}
	return f.standbys.check()
}

func tableNames() (names []string) {
	for _, s := range settings {
		if table, _ := splitKey(s.Key); table != "" && !slices.Contains(names, table) {
			names = append(names, table)
		}
	}
	return names
}

// key returns a node's full dotted key, given the table that it is in, and its place as file:line.
func (f *fileReader) key(table string, node *unstable.Node) (key, where string) {
	key = table
	for parts := node.Key(); parts.Next(); {
		key = strings.TrimPrefix(key+"."+string(parts.Node().Data), ".")
		where = fmt.Sprintf("%s:%d", f.path, f.parser.Shape(parts.Node().Raw).Start.Line)
	}
	return key, where
}

func (f *fileReader) keyValue(table string, node *unstable.Node) error {
	key, where := f.key(table, node)
	value := node.Value()
	if isRuleKey(key) || isStandbyKey(key) {
		return f.tableValue(key, where, value)
	}
	i := slices.IndexFunc(settings, func(s Setting) bool { return s.Key == key })
	if i < 0 && value.Kind == unstable.InlineTable {
		for children := value.Children(); children.Next(); {
			if err := f.keyValue(key, children.Node()); err != nil {
				return err
			}
		}
		return nil
	}
	if i < 0 {
		return fmt.Errorf("%s: unknown key %q; %s", where, key, suggestKey(key))
	}
	text, err := valueText(value, settings[i].list)
	if err == nil {
		err = settings[i].apply(f.config, text, filepath.Dir(f.path))
	}
	if err != nil {
		return fmt.Errorf("%s: %s: %w", where, key, err)
	}
	return nil
}

// tableValue applies a key that belongs to a [[slot]] rule or to a [[standby]].
func (f *fileReader) tableValue(key, where string, value *unstable.Node) (err error) {
	header := f.rules.header
	switch {
	case key == standbyTable:
		header = f.standbys.header
		fallthrough
	case key == ruleTable, key == holdTable:
		return f.inlineTables(key, where, value, header)
	case isStandbyKey(key):
		err = f.standbys.set(key, value)
	default:
		var text string
		text, err = valueText(value, false)
		if err == nil {
			err = f.rules.set(key, text)
		}
	}
	if err != nil {
		return fmt.Errorf("%s: %s: %w", where, key, err)
	}
	return nil
}

// inlineTables reads an array of inline tables, as if each had a [[key]] header.
func (f *fileReader) inlineTables(
	key, where string, value *unstable.Node, header func(string, bool, string) error,
) error {
	wrongShape := fmt.Errorf(`%s: %s: expected a list of tables; write [[%s]] above each`, where, key, key)
	if key == holdTable {
		wrongShape = fmt.Errorf(`%s: %s: expected a list of tables, as in hold = [{ op = "delete", min_rows = 1000 }]`,
			where, key)
	}
	if value.Kind != unstable.Array {
		return wrongShape
	}
	for tables := value.Children(); tables.Next(); {
		if tables.Node().Kind != unstable.InlineTable {
			return wrongShape
		}
		if err := header(key, true, where); err != nil {
			return err
		}
		for children := tables.Node().Children(); children.Next(); {
			if err := f.keyValue(key, children.Node()); err != nil {
				return err
			}
		}
	}
	return nil
}

// valueText returns a value as it would be written on the command line.
func valueText(value *unstable.Node, list bool) (string, error) {
	switch {
	case value.Kind == unstable.Array && list:
		var items []string
		for children := value.Children(); children.Next(); {
			item, err := valueText(children.Node(), false)
			if err != nil {
				return "", err
			}
			items = append(items, item)
		}
		return strings.Join(items, ","), nil
	case value.Kind == unstable.Array || value.Kind == unstable.InlineTable:
		return "", errors.New("expected a single value; remove the brackets")
	case value.Kind == unstable.Integer:
		return strings.ReplaceAll(string(value.Data), "_", ""), nil
	}
	return strings.TrimSpace(string(value.Data)), nil
}
