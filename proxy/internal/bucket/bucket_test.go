package bucket_test

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/bucket"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
)

const secret = "not-to-be-shown"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, url, endpoint string) *bucket.Store {
	t.Helper()
	parsed, err := config.ParseArchiveURL(url)
	must(t, err)
	store, err := bucket.Open(config.Archive{URL: parsed, Endpoint: endpoint, Region: "us-east-1"})
	must(t, err)
	return store
}

// begun returns a directory that has a manifest, and its store.
func begun(t *testing.T) (string, *bucket.Store) {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "archive")
	must(t, os.Mkdir(dir, 0o700))
	store := open(t, "file://"+dir, "")
	_, err := store.Swap(t.Context(), archive.ManifestName, []byte("first"), "")
	must(t, err)
	return dir, store
}

// served returns a store whose server has a fault that no real one at hand has.
func served(t *testing.T, handler http.HandlerFunc) *bucket.Store {
	t.Helper()
	t.Setenv("AWS_ACCESS_KEY_ID", "walrelay")
	t.Setenv("AWS_SECRET_ACCESS_KEY", secret)
	t.Setenv("AWS_EC2_METADATA_DISABLED", "true")
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return open(t, "s3://bucket/prefix", server.URL)
}

func TestAURLNamesABucketOrADirectory(t *testing.T) {
	for text, want := range map[string]string{
		"s3://bucket": "s3://bucket", "s3://bucket//a/b/": "s3://bucket/a/b", "s3://bucket/../a ü": "s3://bucket/a ü",
		"file:///mnt/x/../archive/": "file:///mnt/archive",
		"s3://key:" + secret + "@b": "no login", "s3://b?key=" + secret: "no parameters",
		"s3://host:9000/b":    "archive.endpoint",
		"file://relative/dir": "must be like", "/mnt/archive": "must be like", "s3:bucket": "must be like",
		"s3:///prefix": "must be like", "https://bucket": "must be like", "s3://b/%" + secret: "must be like",
	} {
		url, err := config.ParseArchiveURL(text)
		if err == nil && url.String() != want ||
			err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), secret)) {
			t.Errorf("%s: got %s and %v, want %q", text, url, err, want)
		}
	}
}

func TestOneOfManyConditionalWritesToADirectoryWins(t *testing.T) {
	dir, store := begun(t)
	must(t, archive.Probe(t.Context(), store))
	_, version, err := store.Get(t.Context(), archive.ManifestName)
	must(t, err)
	var writers sync.WaitGroup
	outcomes := make([]error, 8)
	for i := range outcomes {
		own := open(t, "file://"+dir, "")
		writers.Go(func() { _, outcomes[i] = own.Swap(t.Context(), archive.ManifestName, []byte{byte(i)}, version) })
	}
	writers.Wait()
	content, _, err := store.Get(t.Context(), archive.ManifestName)
	must(t, err)
	for i, outcome := range outcomes {
		if won := i == int(content[0]); won && outcome != nil || !won && !errors.Is(outcome, archive.ErrChanged) {
			t.Errorf("writer %d got %v, and the manifest is that of %d", i, outcome, content[0])
		}
	}
}

func TestAnEmptyMountPointIsAStoreThatFails(t *testing.T) {
	dir, store := begun(t)
	must(t, store.Put(t.Context(), "wal/1", []byte("one")))
	must(t, errors.Join(os.Rename(dir, dir+".away"), os.Mkdir(dir, 0o700)))
	_, _, read := store.Get(t.Context(), "wal/1")
	for what, err := range map[string]error{
		"read": read, "write": store.Put(t.Context(), "wal/2", nil), "delete": store.Delete(t.Context(), "wal/1"),
	} {
		if err == nil || errors.Is(err, archive.ErrNotFound) || damage.Is(err) {
			t.Errorf("%s: got %v", what, err)
		}
	}
	must(t, errors.Join(os.Remove(dir), os.Rename(dir+".away", dir), store.Delete(t.Context(), "wal/1")))
	if _, _, err := store.Get(t.Context(), "wal/1"); !errors.Is(err, archive.ErrNotFound) {
		t.Errorf("once it is mounted: got %v", err)
	}
}

func TestAListOfADirectoryClearsUpAfterACrash(t *testing.T) {
	dir, store := begun(t)
	must(t, store.Put(t.Context(), "wal/1", nil))
	old, fresh := filepath.Join(dir, "wal", ".writing-old"), filepath.Join(dir, "wal", ".writing-fresh")
	must(t, errors.Join(os.WriteFile(old, nil, 0o600), os.WriteFile(fresh, nil, 0o600)))
	must(t, os.Chtimes(old, time.Time{}, time.Now().Add(-2*time.Hour)))
	var names []string
	must(t, store.List(t.Context(), func(name string) error {
		names = append(names, name)
		return nil
	}))
	left, err := filepath.Glob(filepath.Join(dir, "wal", ".*"))
	if err != nil || !slices.Equal(left, []string{fresh}) || !slices.Equal(names, []string{"LOCK", "manifest", "wal/1"}) {
		t.Errorf("listed %q, and left %q: %v", names, left, err)
	}
}

func TestAServerMustHonourBothConditions(t *testing.T) {
	for _, ignored := range []string{"If-Match", "If-None-Match", "both", "unimplemented", "neither"} {
		var etag atomic.Pointer[string]
		store := served(t, func(answer http.ResponseWriter, request *http.Request) {
			body, _ := io.ReadAll(request.Body)
			request.Header.Del(ignored)
			match, noneMatch, now := request.Header.Get("If-Match"), request.Header.Get("If-None-Match"), etag.Load()
			switch {
			case request.Method == http.MethodDelete:
				answer.WriteHeader(http.StatusNoContent)
			case ignored == "unimplemented":
				answer.WriteHeader(http.StatusNotImplemented)
			case ignored != "both" && now != nil && (noneMatch == "*" || match != "" && match != *now):
				answer.WriteHeader(http.StatusPreconditionFailed)
			default:
				etag.Store(new(`"` + string(body) + `"`))
				answer.Header().Set("ETag", *etag.Load())
			}
		})
		err := archive.Probe(t.Context(), store)
		if ignored == "neither" && err != nil || ignored != "neither" && !errors.Is(err, archive.ErrUnconditional) {
			t.Errorf("%s: got %v", ignored, err)
		}
	}
}

func TestAMissingBucketIsNoMissingObject(t *testing.T) {
	for body, missing := range map[string]bool{
		"<Error><Code>NoSuchKey</Code></Error>": true, "<Error><Code>NoSuchBucket</Code></Error>": false,
	} {
		store := served(t, func(answer http.ResponseWriter, _ *http.Request) {
			http.Error(answer, body, http.StatusNotFound)
		})
		_, _, err := store.Get(t.Context(), "wal/1")
		if err == nil || errors.Is(err, archive.ErrNotFound) != missing || damage.Is(err) {
			t.Errorf("%s: got %v", body, err)
		}
	}
}
