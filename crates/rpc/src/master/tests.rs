use super::*;
use crate::Roles;

fn info(roles: Roles, global_rank: usize) -> MemberInfo {
    let (role, rank) = roles.locate(global_rank).unwrap();
    let member = Member { role, group: role.to_string(), rank, global_rank };
    let address = "127.0.0.1:1".parse().unwrap();
    MemberInfo {
        member,
        host: "host".into(),
        pid: 1,
        address,
        listener_id: String::new(),
        serial: 0,
    }
}

/// A formed world in which member `r` is on channel `r`.
fn world(workers: usize) -> Master {
    let terms = Terms {
        roles: Roles::workers(workers),
        dynamic: false,
        restartable_master: false,
        encrypt: true,
    };
    let mut master = Master::new(terms, &info(terms.roles, 0).member);
    for channel in 0..workers {
        let outputs = master.handle(
            ReplyTo { channel, id: 0 },
            MasterRequest::Join(Box::new(Application::new(terms, info(terms.roles, channel)))),
        );
        assert_eq!(outputs.len(), if channel + 1 == workers { workers } else { 0 });
    }
    master
}

fn arrive(master: &mut Master, channel: ChannelId) -> Vec<Output> {
    let value = Payload::encode(&channel).unwrap();
    let ask = MasterRequest::Arrive { scope: Scope::All, purpose: "barrier".into(), value };
    master.handle(ReplyTo { channel, id: 1 }, ask)
}

fn is_free_of_rounds(master: &Master) -> bool {
    master.rounds.iter().all(|round| round.arrived.is_empty())
}

#[test]
fn a_round_of_thousands_ends_with_the_last_and_leaves_nothing() {
    let master = &mut world(4096);
    assert!((1..4096).all(|channel| arrive(master, channel).is_empty()));
    let outputs = arrive(master, 0);
    assert_eq!(outputs.iter().filter(|it| matches!(it, Output::Answer(_, Ok(_)))).count(), 4096);
    assert!(is_free_of_rounds(master));
}

#[test]
fn a_failed_round_leaves_nothing_and_names_a_bounded_list() {
    let master = &mut world(100);
    arrive(master, 1);
    let give_up = MasterRequest::GiveUp(Some(Scope::All), Duration::from_secs(1));
    let outputs = master.handle(ReplyTo { channel: 1, id: 2 }, give_up);
    let Output::Answer(_, Err(error)) = &outputs[0] else { panic!("{outputs:?}") };
    assert!(error.message().starts_with("worker_0, worker_2, worker_3"), "{error}");
    assert!(error.message().ends_with("worker_20 and 79 more did not reach barrier within 1s"));
    assert!(is_free_of_rounds(master));
}

#[test]
fn a_survivor_that_is_ahead_of_the_new_master_hears_who_has_died() {
    let terms = Terms {
        roles: Roles::serving(3, 0),
        dynamic: true,
        restartable_master: false,
        encrypt: true,
    };
    let [first, survivor, dead] = [0, 1, 2].map(|rank| MemberInfo {
        listener_id: rank.to_string(),
        serial: 1 + rank as u64,
        ..info(terms.roles, rank)
    });
    let mut master = Master::new(terms, &first.member);
    let known = vec![(dead.clone(), true)];
    let application = Application { returning: true, known, ..Application::new(terms, survivor) };
    master.handle(ReplyTo { channel: 1, id: 0 }, MasterRequest::Join(Box::new(application)));
    let outputs = master.stop_awaiting(&dead);
    let [Output::News(1, news)] = &outputs[..] else { panic!("{outputs:?}") };
    assert_eq!(news.clone().decode(String::new), Ok((dead, false)));
}
