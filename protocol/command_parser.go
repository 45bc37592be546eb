package protocol

import (
	"strconv"
	"strings"
)

// ParseCommand reads a replication command in the syntax of any of PostgreSQL 14
// to 19. Its error is an *Error with the SQLSTATE that PostgreSQL gives.
func ParseCommand(text string) (Command, error) {
	p := &parser{rest: text}
	p.advance()
	var command Command
	switch {
	case p.accept("IDENTIFY_SYSTEM"):
		command = IdentifySystem{}
	case p.accept("SHOW"):
		command = p.show()
	case p.accept("TIMELINE_HISTORY"):
		command = TimelineHistory{Timeline: p.timeline()}
	case p.accept("CREATE_REPLICATION_SLOT"):
		command = p.createSlot()
	case p.accept("READ_REPLICATION_SLOT"):
		command = ReadSlot{Name: p.slotName()}
	case p.accept("ALTER_REPLICATION_SLOT"):
		command = AlterSlot{Name: p.slotName(), Options: p.optionList()}
	case p.accept("DROP_REPLICATION_SLOT"):
		command = DropSlot{Name: p.slotName(), Wait: p.accept("WAIT")}
	case p.accept("START_REPLICATION"):
		command = p.start()
	case p.accept("UPLOAD_MANIFEST"):
		command = UploadManifest{}
	case p.accept("BASE_BACKUP"):
		return BaseBackup{}, nil
	default:
		return SQL{}, nil
	}
	p.accept(";")
	p.take(tokenEnd)
	if p.err != nil {
		return nil, p.err
	}
	return command, nil
}

// parser keeps its first error and from then on sees only the end of the text, so
// the grammar below needs no checks between its steps.
type parser struct {
	token token
	rest  string
	err   *Error
}

func (p *parser) advance() { p.token, p.rest = scanToken(p.rest) }

func (p *parser) fail(err *Error) {
	if p.err == nil {
		p.err = err
	}
	p.token, p.rest = token{kind: tokenEnd}, ""
}

func (p *parser) failSyntax() { p.fail(Errorf(SyntaxError, "syntax error")) }

// at reports whether the next token is the given keyword or symbol.
func (p *parser) at(text string) bool {
	return (p.token.kind == tokenKeyword || p.token.kind == tokenSymbol) && p.token.text == text
}

// accept consumes the next token if it is the given keyword or symbol, and reports whether it did.
func (p *parser) accept(text string) bool {
	found := p.at(text)
	if found {
		p.advance()
	}
	return found
}

func (p *parser) expect(text string) {
	if !p.accept(text) {
		p.failSyntax()
	}
}

// take consumes the next token and returns its text. It is a syntax error if the token is of another kind.
func (p *parser) take(kind tokenKind) string {
	if p.token.kind != kind {
		p.failSyntax()
	}
	text := p.token.text
	p.advance()
	return text
}

func (p *parser) slotName() SlotName { return SlotName(p.take(tokenIdentifier)) }

func (p *parser) timeline() TimelineID {
	text := p.take(tokenNumber)
	id, err := strconv.ParseUint(text, 10, 32)
	if err != nil || id == 0 {
		p.fail(Errorf(SyntaxError, "invalid timeline %s", text))
	}
	return TimelineID(id)
}

func (p *parser) lsn() LSN {
	l, err := ParseLSN(p.take(tokenLSN))
	if err != nil {
		p.fail(Errorf(SyntaxError, "invalid streaming start location"))
	}
	return l
}

func (p *parser) show() Show {
	parts := []string{p.take(tokenIdentifier)}
	for p.accept(".") {
		parts = append(parts, p.take(tokenIdentifier))
	}
	return Show{Name: strings.Join(parts, ".")}
}

func (p *parser) start() Command {
	var slot SlotName
	if p.accept("SLOT") {
		slot = p.slotName()
		if slot == "" {
			p.fail(Errorf(UndefinedObject, `replication slot "" does not exist`))
		}
	}
	if slot != "" && p.at("LOGICAL") {
		p.advance()
		command := StartLogical{Slot: slot, Start: p.lsn()}
		if p.at("(") {
			command.Options = p.optionList()
		}
		return command
	}
	p.accept("PHYSICAL")
	command := StartPhysical{Slot: slot, Start: p.lsn()}
	if p.accept("TIMELINE") {
		command.Timeline = p.timeline()
	}
	return command
}

func (p *parser) createSlot() CreateSlot {
	command := CreateSlot{Name: p.slotName(), Temporary: p.accept("TEMPORARY")}
	if p.accept("LOGICAL") {
		command.Logical, command.Plugin = true, p.take(tokenIdentifier)
		command.Options = p.createOptions()
		return command
	}
	p.expect("PHYSICAL")
	for i, option := range p.createOptions() {
		switch option.Name {
		case "reserve_wal", "snapshot", "two_phase", "failover":
			if option.Name != "reserve_wal" || i > 0 {
				p.fail(Errorf(SyntaxError, "conflicting or redundant options"))
			}
			var err error
			if command.ReserveWAL, err = option.Boolean(); err != nil {
				p.fail(Describe(err))
			}
		default:
			p.fail(Errorf(InternalError, "unrecognized option: %s", option.Name))
		}
	}
	return command
}

// bareOptions maps the keywords that PostgreSQL 14 has for a new slot to the options that replaced them.
var bareOptions = map[string]Option{
	"RESERVE_WAL":       {Name: "reserve_wal"},
	"TWO_PHASE":         {Name: "two_phase"},
	"EXPORT_SNAPSHOT":   {Name: "snapshot", Value: "export", HasValue: true},
	"NOEXPORT_SNAPSHOT": {Name: "snapshot", Value: "nothing", HasValue: true},
	"USE_SNAPSHOT":      {Name: "snapshot", Value: "use", HasValue: true},
}

func (p *parser) createOptions() []Option {
	if p.at("(") {
		return p.optionList()
	}
	var options []Option
	for p.token.kind == tokenKeyword {
		option, known := bareOptions[p.take(tokenKeyword)]
		if !known {
			p.failSyntax()
		}
		options = append(options, option)
	}
	return options
}

func (p *parser) optionList() []Option {
	p.expect("(")
	options := []Option{p.option()}
	for p.accept(",") {
		options = append(options, p.option())
	}
	p.expect(")")
	return options
}

func (p *parser) option() Option {
	var option Option
	if p.token.kind == tokenKeyword {
		option.Name = lowerASCII(p.take(tokenKeyword))
	} else {
		option.Name = p.take(tokenIdentifier)
	}
	if kind := p.token.kind; kind == tokenIdentifier || kind == tokenString || kind == tokenNumber {
		option.Value, option.HasValue = p.take(kind), true
	}
	return option
}

// Boolean returns the option's value as a Boolean. An option without a value is true.
func (o Option) Boolean() (bool, error) {
	switch value := lowerASCII(o.Value); {
	case !o.HasValue, value == "true", value == "on", value == "1":
		return true, nil
	case value == "false", value == "off", value == "0":
		return false, nil
	}
	return false, Errorf(SyntaxError, "%s requires a Boolean value", o.Name)
}
