package lives

import "fmt"

// alterBoth returns a step that runs ALTER SUBSCRIPTION on both subscribers.
func alterBoth(clause string, next state) step {
	return step{text: "ALTER SUBSCRIPTION " + clause, after: next, play: func(l *life) { l.alterSubscriptions(clause) }}
}

func (g *generator) addPublication() { g.subscribeTo(g.anyPublication()) }

func (g *generator) subscribeTo(p publicationID) {
	if next := g.now(); !next.publications[p] {
		next.publications[p] = true
		g.changePublications(fmt.Sprint("ADD PUBLICATION ", p), next.publications)
	}
}

func (g *generator) dropPublication() {
	next, p := g.now(), g.anyPublication()
	next.publications[p] = false
	if next.publications != g.now().publications && next.publications != (publicationSet{}) {
		g.changePublications(fmt.Sprint("DROP PUBLICATION ", p), next.publications)
	}
}

func (g *generator) setPublication() {
	if set := g.somePublications(); set != g.now().publications {
		g.changePublications(fmt.Sprint("SET PUBLICATION ", set), set)
	}
}

func (g *generator) changePublications(clause string, set publicationSet) {
	next := g.now()
	next.publications = set
	switch {
	case !g.safe(next):
	case next.enabled && g.chance(90):
		g.refreshWith(clause, set)
	default:
		// PostgreSQL does not refresh a disabled subscription.
		g.add(alterBoth(clause+" WITH (refresh = false)", next))
	}
}

func (g *generator) refresh() {
	g.enable()
	g.refreshWith("REFRESH PUBLICATION", g.now().publications)
}

// refreshWith adds a step that makes the subscribed tables those that a set publishes now.
func (g *generator) refreshWith(clause string, set publicationSet) {
	for t := range table(tableCount) {
		if now := g.now(); now.stale[t] && now.catalog.publishes(set, t) {
			g.clean()
		}
	}
	next, copyData := g.now(), g.chance(90)
	next.publications = set
	for t := range table(tableCount) {
		switch published := next.catalog.publishes(set, t); {
		case published && !next.tables[t].in:
			next.tables[t] = subscribed{in: true, since: len(g.steps), copied: copyData}
		case !published && next.tables[t].in:
			next.tables[t], next.stale[t] = subscribed{}, true
		}
	}
	if !copyData {
		clause += " WITH (copy_data = false)"
	}
	g.add(alterBoth(clause, next))
}

// clean empties the tables that have left the subscriptions, so that they can be copied again.
// It ends the workers first, since one that knew a table as ready goes on applying its backlog.
func (g *generator) clean() {
	next, sql := g.now(), ""
	for t := range table(tableCount) {
		if next.stale[t] {
			sql += fmt.Sprintf("TRUNCATE %s; ", t)
		}
	}
	next.stale = [tableCount]bool{}
	g.add(step{text: "on the subscribers: " + sql + "reconnect", after: next, renews: true, play: func(l *life) {
		l.disable()
		l.onSubscribers(sql)
		l.alterSubscriptions("ENABLE")
	}})
}

func (g *generator) changeOption() {
	next := g.now()
	switch option := pick(g, "binary", "origin", "streaming"); {
	case option == "binary" && !g.asText:
		next.binary = !next.binary
		g.add(alterBoth(fmt.Sprintf("SET (binary = %t)", next.binary), next))
	case option == "origin" && g.version >= 16:
		next.localOnly = !next.localOnly
		origin := "any"
		if next.localOnly {
			origin = "none"
		}
		g.add(alterBoth(fmt.Sprintf("SET (origin = %s)", origin), next))
	case option == "streaming":
		g.add(alterBoth(fmt.Sprintf("SET (streaming = %s)", g.anyStreaming()), next))
	}
}

func (g *generator) anyStreaming() string {
	if g.version < 16 {
		return pick(g, "off", "on")
	}
	return pick(g, "off", "on", "parallel")
}

// fallBehind makes both subscribers slow or disables them, or undoes that.
func (g *generator) fallBehind() {
	switch now := g.now(); {
	case !now.enabled:
		g.enable()
	case g.chance(40):
		g.disable()
	default:
		g.setSlow(!now.slow)
	}
	g.steps[len(g.steps)-1].dwell = pick(g, 20, 50)
}

func (g *generator) enable() {
	if next := g.now(); !next.enabled {
		next.enabled = true
		g.add(alterBoth("ENABLE", next))
	}
}

func (g *generator) disable() {
	if next := g.now(); next.enabled {
		next.enabled = false
		g.add(step{text: "ALTER SUBSCRIPTION DISABLE", after: next, play: (*life).disable})
	}
}

func (g *generator) setSlow(slow bool) {
	next, text, sql := g.now(), "the subscribers are quick again", "DELETE FROM pace"
	if next.slow == slow {
		return
	}
	next.slow = slow
	if slow {
		text, sql = "the subscribers take 15 ms for each row of t0", "INSERT INTO pace VALUES (0.015)"
	}
	g.add(step{text: text, after: next, play: func(l *life) { l.onSubscribers(sql) }})
}

// compare lifts whatever keeps the subscribers behind, and adds a comparison.
// Most often it first fetches the tables that are published and not subscribed yet.
func (g *generator) compare() {
	g.enable()
	for t := range table(tableCount) {
		if now := g.now(); !now.tables[t].in && now.catalog.publishes(now.publications, t) && g.chance(70) {
			g.refresh()
		}
	}
	if g.now().paused {
		g.togglePause()
	}
	g.setSlow(false)
	g.add(step{
		text: "catch up and compare", after: g.now(), compares: true, renews: true, play: (*life).catchUpAndCompare,
	})
}
