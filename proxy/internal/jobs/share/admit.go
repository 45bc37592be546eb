package share

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// restartInterval is how often an admission looks whether its feed streams again.
const restartInterval = 10 * time.Millisecond

// admission is a feed's taking in of further keys.
type admission struct {
	inventory *feedback.Inventory
	major     int
	// hosts are the feed's open shares, and guests those of other feeds that it can serve beside them.
	hosts, guests []*feeds.Share
	union         feedback.Asking
}

// admit opens a share on a feed for each of some others that it can serve exactly, and hands their slots over.
func (g *gatherer) admit(ctx context.Context, host *feeds.Feed, guests []*feeds.Share) error {
	a, err := g.plan(ctx, host, guests)
	if err != nil {
		why := feedback.ApartNoEvidence.Because("the upstream's catalog cannot be read: %v", err)
		for _, guest := range guests {
			g.refuse(host, guest, why)
		}
	}
	if err != nil || len(a.guests) == 0 {
		return err
	}
	// A share's basis must have no commit that lies after its beginning.
	waiting, cancel := context.WithTimeout(ctx, levelPatience)
	defer cancel()
	host.Await(waiting, a.inventory.Position)
	if opened, err := g.open(host, a); !opened {
		return err
	}
	waiting, cancel = context.WithTimeout(ctx, levelPatience)
	defer cancel()
	for more := true; more && !host.Cover().Verified; {
		more = notify.Pause(waiting, restartInterval, nil)
	}
	for _, guest := range a.guests {
		if twin := twinOn(host, guest); twin != nil {
			err = errors.Join(err, g.handOver(ctx, guest, twin))
		}
	}
	return err
}

func (g *gatherer) refuse(host *feeds.Feed, guest *feeds.Share, why feedback.Apart) {
	pair := pairing{guest: guest.Ref(), host: host.ID}
	g.refused[pair] = refusal{Refusal: g.refused[pair].Again(why, time.Now()), seen: true}
	g.keepApart(guest, why)
}

// plan reads the catalog, and finds out which of some shares a feed can serve beside its own.
func (g *gatherer) plan(ctx context.Context, host *feeds.Feed, guests []*feeds.Share) (admission, error) {
	conn, err := g.Control.Logical(ctx, host.Key())
	if err != nil {
		return admission{}, err
	}
	defer conn.Close()
	if unfit := g.Streams.Unfit(conn.Conn); unfit.Set() {
		for _, guest := range guests {
			g.refuse(host, guest, unfit)
		}
		return admission{}, nil
	}
	a := admission{hosts: host.OpenShares(), major: conn.MajorVersion()}
	if a.inventory, err = takeInventory(conn.Conn, slices.Concat(a.hosts, guests)); err != nil {
		return a, err
	}
	keys := askings(a.hosts)
	for _, guest := range guests {
		if slices.ContainsFunc(a.guests, func(other *feeds.Share) bool { return other.Key().Equal(guest.Key()) }) {
			continue // It follows when that share is there.
		}
		union, apart := a.inventory.Combine(append(slices.Clip(keys), guest.Key().Asking()))
		if len(keys) == protocol.MaxSeats || len(host.Shares())+len(a.guests) >= catalog.MaxShares {
			apart = feedback.ApartLimit.Because("the feed %q has its limit of keys", host.Slot)
		}
		if apart.Set() {
			g.refuse(host, guest, apart)
			continue
		}
		if err := g.Streams.Survey(ctx, guest.Feed, conn.Conn); err != nil {
			return a, err
		}
		a.guests, a.union, keys = append(a.guests, guest), union, append(keys, guest.Key().Asking())
	}
	if len(a.guests) == 0 {
		return a, nil
	}
	return a, conn.FlushUpTo(a.inventory.Position)
}

func askings(shares []*feeds.Share) (keys []feedback.Asking) {
	for _, share := range shares {
		keys = append(keys, share.Key().Asking())
	}
	return keys
}

// takeInventory has the types of the columns only if some shares' settings differ.
func takeInventory(conn *upstream.Conn, shares []*feeds.Share) (*feedback.Inventory, error) {
	var (
		publications []string
		withTypes    bool
	)
	for _, key := range askings(shares) {
		publications = append(publications, key.Publications...)
		withTypes = withTypes || len(protocol.OtherText(shares[0].Key().Settings, key.Settings)) > 0
	}
	return conn.Inventory(publications, withTypes)
}

// open has a feed reconnect with the further keys, and reports whether it has. It does nothing if the feed has changed
// since the plan was made, or would have to begin a large transaction anew.
func (g *gatherer) open(host *feeds.Feed, a admission) (opened bool, err error) {
	unlock := host.TryLock()
	if unlock == nil {
		return false, nil
	}
	defer unlock()
	unchanged := func() bool {
		_, end := host.Range()
		same := func(a, b *feeds.Share) bool { return a.Ref() == b.Ref() }
		return end >= a.inventory.Position && slices.EqualFunc(host.OpenShares(), a.hosts, same) &&
			!host.Record().Sharing.Past(end)
	}
	if !host.Cover().Verified || !unchanged() || host.Log().Staged() > 0 {
		return false, nil
	}
	err = g.Streams.Between(host, func() error {
		opened = unchanged()
		if !opened {
			return nil
		}
		_, end := host.Range()
		return host.Store(func(r *catalog.Feed) { a.apply(r, end) })
	})
	if opened && err == nil {
		g.Log.Info("a feed takes in the keys of other feeds", host.Field(), zap.Int("keys", len(a.hosts)+len(a.guests)),
			zap.Strings("publications", a.union.Publications))
	}
	return opened && err == nil, err
}

// apply opens the guests' shares in the record of a feed whose log ends at a position.
func (a admission) apply(r *catalog.Feed, end protocol.LSN) {
	for _, guest := range a.guests {
		r.Census = r.Census.Adopt(guest.Record().Census, guest.Key().Publications)
	}
	r.EditShares(func(sharing *catalog.Sharing) {
		sharing.SendsEmpty = a.major < 15
		for _, guest := range a.guests {
			sharing.Add(guest.Key(), end)
		}
		for i, share := range sharing.Shares {
			if share.Open() && share.Basis == nil {
				sharing.Shares[i].Basis = &feedback.Basis{
					Since: end, Snapshot: a.inventory.Snapshot, Digest: a.inventory.Digest(share.Key.Publications),
				}
			}
		}
	})
	r.Key.Settings = a.union.Settings
}
