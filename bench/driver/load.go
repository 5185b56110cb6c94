package main

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	model          = "acme/painter"
	completionWait = 2 * time.Minute
)

// A target is all that differs between the systems under test.
type target struct {
	APIs       []string `json:"apis"`
	Receivers  []string `json:"receivers"`
	SubmitPath string   `json:"submit_path"` // The job's key replaces {key}, or else goes in a header.
	APIKey     string   `json:"api_key"`
	Fields     string   `json:"fields"`    // The members of a submit's body, beside its input.
	IsFacade   bool     `json:"is_facade"` // A submit then has no key, and its answer is the result.
}

var (
	aimedAt         target
	apis, receivers pool
	waiting         sync.Map // For each key in flight, a channel for the time that its completion was read.
)

func aim(at target) (struct{}, error) {
	aimedAt, apis, receivers = at, newPool(at.APIs), newPool(at.Receivers)
	return struct{}{}, nil
}

type plan struct {
	Seconds   float64  `json:"seconds"`   // How long new work starts. What has started is then waited for.
	InFlight  int      `json:"in_flight"` // Callers that each wait for a job before the next, or else:
	Rate      float64  `json:"rate"`      // Poisson arrivals a second, which wait for nothing.
	FileBytes int64    `json:"file_bytes"`
	Webhooks  []string `json:"webhooks"` // The URLs of a flood.
}

type outcome struct {
	Count     int64     `json:"count"`
	Seconds   float64   `json:"seconds"`
	Retries   int64     `json:"retries"`
	LatencyMS []float64 `json:"latency_ms"` // From the first `succeeded` webhook's start to the completion's read.
}

func runJobs(p plan) (outcome, error) {
	var lock sync.Mutex
	latencies := []float64{}
	result, err := drive(p, func(int64) error {
		latency, err := oneJob(input{Prompt: randomName(), FileBytes: p.FileBytes})
		lock.Lock()
		defer lock.Unlock()
		latencies = append(latencies, latency.Seconds()*1000)
		return err
	})
	if err == nil {
		result.LatencyMS = latencies
	}
	return result, err
}

func oneJob(in input) (time.Duration, error) {
	key, completed := in.Prompt, make(chan int64, 1)
	rawInput, _ := json.Marshal(in)
	if aimedAt.IsFacade {
		headers := "Prefer: wait=60\r\nAuthorization: Bearer " + aimedAt.APIKey + "\r\n"
		return 0, apis.post(aimedAt.SubmitPath, headers, fmt.Appendf(nil, `{"input":%s}`, rawInput))
	}
	waiting.Store(key, completed)
	body := fmt.Appendf(nil, `{%s,"input":%s}`, aimedAt.Fields, rawInput)
	path, headers := strings.Replace(aimedAt.SubmitPath, "{key}", key, 1), ""
	if path == aimedAt.SubmitPath {
		headers = "Idempotency-Key: " + key + "\r\nAuthorization: Bearer " + aimedAt.APIKey + "\r\n"
	}
	if err := apis.post(path, headers, body); err != nil {
		return 0, err
	}
	overdue := time.NewTimer(completionWait)
	defer overdue.Stop()
	select {
	case readAt := <-completed:
		p, billed := byKey.Load(key)
		if !billed {
			return 0, fmt.Errorf("the job %s ended without reaching the provider", key)
		}
		return time.Duration(readAt - p.(*prediction).succeededAt.Load()), nil
	case err := <-unanswered:
		return 0, err
	case <-overdue.C:
		return 0, fmt.Errorf("the job %s did not end within %s", key, completionWait)
	}
}

// flood sends webhooks alone, each about a prediction of its own.
func flood(p plan) (outcome, error) {
	return drive(p, func(number int64) error {
		url := p.Webhooks[number%int64(len(p.Webhooks))]
		ended := newPrediction(model, url, input{}, []byte(`{"prompt":"a lighthouse at dusk"}`))
		ended.status.Store("succeeded")
		return ended.announce()
	})
}

func drive(p plan, work func(number int64) error) (outcome, error) {
	var count atomic.Int64
	var callers sync.WaitGroup
	failed, began := make(chan error, 1), time.Now()
	end := began.Add(seconds(p.Seconds))
	call := func(again bool) {
		defer callers.Done()
		for first := true; first || again && time.Now().Before(end); first = false {
			if err := work(count.Add(1)); err != nil {
				noteFailure(failed, err)
				return
			}
		}
	}
	retries.Store(0)
	for range p.InFlight {
		callers.Add(1)
		go call(true)
	}
	// Seeded, so that every system meets the same arrivals.
	chance := rand.New(rand.NewPCG(1, 1))
	for due := began; p.Rate > 0 && due.Before(end); due = due.Add(seconds(chance.ExpFloat64() / p.Rate)) {
		time.Sleep(time.Until(due))
		callers.Add(1)
		go call(false)
	}
	go func() {
		callers.Wait()
		for announcing.Load() > 0 {
			time.Sleep(time.Millisecond)
		}
		select {
		case err := <-unanswered:
			noteFailure(failed, err)
		default:
		}
		close(failed)
	}()
	err := <-failed
	return outcome{count.Load(), time.Since(began).Seconds(), retries.Load(), []float64{}}, err
}

// noteFailure keeps the first, which is the one that explains the rest.
func noteFailure(failures chan error, err error) {
	if err != nil {
		select {
		case failures <- err:
		default:
		}
	}
}

func seconds(count float64) time.Duration {
	return time.Duration(count * float64(time.Second))
}
