package problems

import (
	"fmt"

	"github.com/walrelay/walrelay/proxy/admin"
)

func missingRules(f Facts) (list []admin.Problem) {
	for _, slot := range f.Status.Slots {
		rule, missing := f.MissingRules[slot.Name]
		if !missing {
			continue
		}
		gives := "the delay " + admin.Duration(rule.Delay).String()
		if len(rule.Hold) > 0 {
			gives += fmt.Sprintf(" and the hold rules %v", rule.Hold)
		}
		p := admin.Problem{
			Kind: admin.KindRuleMissing, Level: admin.Warning, Subject: "slot " + string(slot.Name),
			Cause: fmt.Sprintf("slot %s keeps the rule %q of the relay that this one replaced, "+
				"since the settings here are laxer", slot.Name, rule.Name),
			Detail: "That rule has " + gives + ".",
			Remedy: "Write it into this relay's settings, and reload. After that you can shorten or remove it as usual.",
		}
		if f.Status.IsMirror() {
			p.Cause = fmt.Sprintf("this mirror's settings are laxer for slot %s than the first relay's rule %q",
				slot.Name, rule.Name)
			p.Remedy = "Give both relays the same rules, and reload both. A promotion would keep the stricter one."
		}
		list = append(list, p)
	}
	return list
}
