package auth

import (
	"context"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/spool/catalog"
)

// forget deletes the verdicts that are void, and reports whether there were any.
func (a *Authenticator) forget(void func(verdict) bool) (changed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for who, v := range a.verdicts {
		if void(v) {
			delete(a.verdicts, who)
			a.noteUnsavedLocked(who)
			changed = true
		}
	}
	return changed
}

// suspend suspends the verdicts that are in doubt, and reports whether any of them still counted.
func (a *Authenticator) suspend(inDoubt func(verdict) bool) (changed bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for who, v := range a.verdicts {
		if v.counts() && inDoubt(v) {
			v.Suspended = time.Now()
			a.verdicts[who] = v
			a.noteUnsavedLocked(who)
			changed = true
		}
	}
	return changed
}

// makeRoomLocked reports whether there is room for another verdict. If the store is full, it deletes the verdict that
// has been suspended longest.
func (a *Authenticator) makeRoomLocked() bool {
	if len(a.verdicts) < maxVerdicts {
		return true
	}
	suspended := slices.DeleteFunc(slices.Collect(maps.Values(a.verdicts)), verdict.counts)
	if len(suspended) == 0 {
		return false
	}
	oldest := slices.MinFunc(suspended, func(x, y verdict) int { return x.Suspended.Compare(y.Suspended) })
	delete(a.verdicts, oldest.LoginKey)
	a.noteUnsavedLocked(oldest.LoginKey)
	return true
}

func (a *Authenticator) noteUnsavedLocked(who catalog.LoginKey) {
	a.unsaved[who] = true
	a.saveSoon.Raise()
}

// keepSaved writes changed verdicts to the catalog until ctx ends. The rechecks leave their writes to it, so that
// they go on while the volume is full.
func (a *Authenticator) keepSaved(ctx context.Context) {
	for {
		select {
		case <-a.saveSoon:
			a.logFailure(a.save())
		case <-ctx.Done():
			return
		}
	}
}

// save returns once the catalog has every change that was made before the call.
func (a *Authenticator) save() error {
	a.writeMu.Lock()
	defer a.writeMu.Unlock()
	if a.lifetime.Err() != nil {
		return nil
	}
	a.mu.Lock()
	logins := slices.Collect(maps.Keys(a.unsaved))
	a.mu.Unlock()
	for _, who := range logins {
		if err := a.saveOne(who); err != nil {
			return err
		}
	}
	return nil
}

// saveOne writes a login's present state to the catalog. The caller has locked writeMu.
func (a *Authenticator) saveOne(who catalog.LoginKey) (err error) {
	a.mu.Lock()
	v, stored := a.verdicts[who]
	delete(a.unsaved, who)
	a.mu.Unlock()
	if stored {
		err = a.Catalog.PutLogin(v.Login)
	} else {
		err = a.Catalog.DeleteLogin(who)
	}
	if err != nil {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.unsaved[who] = true // The next save tries again.
	}
	return err
}

func (a *Authenticator) logFailure(err error) {
	if err != nil {
		a.Log.Error("could not store a verdict on a role", zap.Error(err))
	}
}
